"""The commands that use a model: `chat`, `serve`, `export` and `sample`."""

import json
import math
import os
import socket
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from ipaddress import ip_address
from pathlib import Path
from typing import TextIO

from k3.checkpoint.gguf import TYPES
from k3.cli.options import add_json, add_model, add_sets, print_json, recipe_judge
from k3.config import load_recipe, load_site
from k3.config.recipe import Recipe
from k3.config.site import Site
from k3.config.tasks import DOMAINS, EFFORTS
from k3.errors import UserError
from k3.pipeline.export import FORMATS, ExportOptions, export_model
from k3.pipeline.models import find_model, model_folder, on_the_hub
from k3.pipeline.progress import Progress
from k3.pipeline.report.terminal import console, harmless, table
from k3.records.message import Message
from k3.records.store import Store
from k3.seeds import derive


def configure_chat(parser: ArgumentParser) -> None:
    """Talk to a model, or ask it one thing with --prompt."""
    add_model(parser)
    add = parser.add_argument
    add("--prompt", help="print the reply to this, and leave")
    add("--effort", choices=EFFORTS, help="reasoning effort (default: max for K3, else none)")
    add(
        "--image",
        dest="images",
        action="append",
        default=[],
        metavar="PATH",
        help="an image for the first message; repeatable",
    )
    add("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    add("--max-tokens", type=int, default=256, help="longest reply (default: %(default)s)")
    add("--no-draft", dest="draft", action="store_false", help="turn speculative decoding off")
    add("--seed", type=int, default=0, help="seed of the sampler (default: %(default)s)")


def execute_chat(args: Namespace) -> None:
    if not 0 <= args.temperature < math.inf:
        raise UserError(f"--temperature must be 0 or more, not {args.temperature}")
    if args.max_tokens < 1:
        raise UserError(f"--max-tokens must be 1 or more, not {args.max_tokens}")
    site = load_site(args.site)
    store = Store(site.store_url)
    folder = model_folder(store, find_model(store, args.model))
    from k3.chat import load_renderer
    from k3.chat.images import read_image
    from k3.infer.client import LocalModel, RequestRefused
    from k3.infer.site import open_served

    limit = site.compute.engine.serve.image_tokens
    images = [read_image(path, limit) for path in args.images]
    model = LocalModel(open_served(folder, site.compute, draft=args.draft), load_renderer(folder))
    settings = {key: getattr(args, key) for key in ("effort", "temperature", "max_tokens")}
    messages: list[Message] = []
    for text in _typed() if args.prompt is None else [args.prompt]:
        messages.append(Message("user", (*images, text) if images and not messages else text))
        try:
            reply = model.reply(messages, seed=derive(args.seed, len(messages)), **settings)
        except RequestRefused as error:
            raise UserError(str(error)) from None
        messages.append(reply.message)
        print_reply(reply.message)


def print_reply(message: Message) -> None:
    out = console()
    if message.thinking.strip():
        out.print(f"(thinking) {harmless(message.thinking)}", style="dim", soft_wrap=True)
    if message.text or not message.tool_calls:
        out.print(harmless(message.text), soft_wrap=True)
    for call in message.tool_calls:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        out.print(harmless(f"(calls) {call.name} {arguments}"), soft_wrap=True)


def _typed() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        print("Type a message; Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return
        if line.strip():
            yield line


def configure_serve(parser: ArgumentParser) -> None:
    """Serve a model through OpenAI's API, with a chat page."""
    add_model(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="what clients must send (default: $K3_API_KEY, or none)")
    add("--name", help="the model's name in the API (default: its stage, folder or Hub name)")
    add("--replicas", type=int, default=1, metavar="N", help="engines; several are Ray actors")
    add("--no-draft", dest="draft", action="store_false", help="turn speculative decoding off")
    add(
        "--fetch-images-from",
        dest="image_hosts",
        action="append",
        default=[],
        metavar="HOST[:PORT]",
        help="fetch images' URLs on this host; repeatable (default: none is fetched)",
    )


def execute_serve(args: Namespace) -> None:
    if args.replicas < 1:
        raise UserError(f"--replicas must be 1 or more, not {args.replicas}")
    key = os.environ.get("K3_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not key.strip():
        raise UserError("the API key is empty; give one, or leave out --api-key and K3_API_KEY")
    for host in args.image_hosts:
        if "/" in host:
            raise UserError(f"--fetch-images-from takes a host such as example.org, not {host}")
    site = load_site(args.site)
    store = Store(site.store_url)
    model = find_model(store, args.model)
    own = model.name if isinstance(model, Path) else model.stage
    name = args.name or (args.model if on_the_hub(store, args.model) else own)
    with _listen(args.host, args.port) as listener:
        address, port = listener.getsockname()[:2]
        local = ip_address(address).is_loopback
        if not local and not key:
            print(f"k3: without an API key, all who reach {address} can use this", file=sys.stderr)
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        folder = model_folder(store, model)
        from k3.serve.api import Access
        from k3.serve.server import serve

        serve(
            folder,
            site.compute,
            Access(name, key and key.strip(), local, [host.lower() for host in args.image_hosts]),
            listener,
            replicas=args.replicas,
            draft=args.draft,
            ready=lambda: print(
                f"Serving `{name}` at {url}/v1, and a chat page at {url}", flush=True
            ),
        )


def _listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        raise UserError(f"--host {host} --port {port} cannot be used: {error}") from None


def configure_export(parser: ArgumentParser) -> None:
    """Write a model to a folder, for other tools to load."""
    add_model(parser)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    add = parser.add_argument
    add(
        "--format",
        choices=FORMATS,
        default="hf",
        help="hf, the default, is the whole model for `transformers`; peft its LoRA adapters; "
        "gguf is for llama.cpp and Ollama; awq and mxfp4 have 4 bits, for `compressed-tensors`",
    )
    add("--type", choices=TYPES, help="of a GGUF's matrices (default: the model's own)")
    add(
        "--data",
        metavar="FILE",
        help="conversations to check the export and calibrate AWQ on (default: the recipe's)",
    )
    add("--no-proof", dest="proof", action="store_false", help="do not open the export again")


def execute_export(args: Namespace) -> None:
    site, folder = load_site(args.site), args.folder.expanduser()
    model = find_model(Store(site.store_url), args.model)
    options = ExportOptions(args.format, args.type, args.data, args.proof)
    with redirect_stdout(sys.stderr):  # Some libraries print as they are imported.
        if proof := export_model(site, model, folder, options):
            print(proof.markdown())
    print(folder.resolve())


COLUMNS = ("problems", "solved", "episodes", "accepted", "masked", "kept")
EPISODES_AT_ONCE = 1024


def configure_sample(parser: ArgumentParser) -> None:
    """Rejection sampling: write a model's verified episodes as SFT data."""
    count = _number(int, 1, math.inf)
    add_model(parser)
    parser.add_argument("out", metavar="FILE", type=Path, help="a new JSONL file")
    parser.add_argument("--recipe", required=True, help="names the environments and the judge")
    add_sets(parser)
    parser.add_argument("--domain", choices=DOMAINS, action="append", help="default: all")
    parser.add_argument("--effort", choices=EFFORTS, default="max")
    parser.add_argument("--problems", type=count, default=256, help="of each domain (256)")
    parser.add_argument("--samples", type=count, default=8, help="episodes a problem (8)")
    parser.add_argument("--keep", type=count, default=1, help="most that are kept of them (1)")
    parser.add_argument(
        "--min-reward", type=_number(float, 0, 1), default=1.0, help="least that is accepted (1)"
    )
    parser.add_argument("--temperature", type=_number(float, 0, 100), default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    add_json(parser)


def execute_sample(args: Namespace) -> None:
    site, recipe = load_site(args.site), load_recipe(args.recipe, args.sets)
    store, out = Store(site.store_url), args.out.expanduser()
    model = find_model(store, args.model)
    if out.exists():
        raise UserError(f"{out} exists already; name a new file")
    # What an interrupted command has sampled stays under this name, and is never taken for whole.
    unfinished = out.with_name(f"{out.name}.{os.getpid()}.unfinished")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        file = unfinished.open("x", encoding="utf-8")
    except OSError as error:
        raise UserError(f"{out}: cannot be written: {error.strerror}") from None
    try:
        with file:
            counts = _sample(args, recipe, site, model_folder(store, model), file)
    finally:
        if empty := not unfinished.stat().st_size:
            unfinished.unlink()
    if empty:
        total = sum(counts.values(), Counter[str]())
        raise UserError(
            f"none of {total['episodes']} episodes ({total['masked']} of them masked) reached a "
            f"reward of {args.min_reward:g}; raise --samples or lower --min-reward"
        )
    unfinished.rename(out)
    summary = [{"domain": d} | {c: own[c] for c in COLUMNS} for d, own in counts.items()]
    if args.json:
        print_json({"file": str(out), "domains": summary})
        return
    rows = table("domain", *COLUMNS)
    for row in summary:
        rows.add_row(*map(str, row.values()))
    console().print(rows)


def _sample(
    args: Namespace, recipe: Recipe, site: Site, folder: Path, file: TextIO
) -> dict[str, Counter[str]]:
    from k3 import checkpoint
    from k3.chat import load_renderer
    from k3.envs import Task, check
    from k3.infer.site import open_engine
    from k3.model import K3
    from k3.model.device import prepare
    from k3.rl.rollout import Player, Selection, collect, records

    compute, judge = site.compute, recipe_judge(recipe, site)
    model = checkpoint.load_frozen(folder, prepare(compute))
    sees = isinstance(model, K3) and model.config.vision is not None
    check(recipe.tasks, vision=sees, judge=judge is not None, sandbox=compute.sandbox)
    player = Player(open_engine(model, compute), load_renderer(folder), compute.sandbox, judge)
    selection = Selection(args.samples, args.keep, args.min_reward, args.temperature)
    counts: dict[str, Counter[str]] = {}
    for domain in dict.fromkeys(args.domain or DOMAINS):
        task, size = Task(domain, recipe.tasks.of(domain)), max(1, EPISODES_AT_ONCE // args.samples)
        problems = task.distinct("train", args.problems, args.seed)
        own = counts[domain] = Counter(
            problems=len(problems), episodes=len(problems) * args.samples
        )
        with Progress(domain) as progress:
            for first in range(0, len(problems), size):
                some, seed = problems[first : first + size], derive(args.seed, domain, first)
                for collected in collect(player, task, some, args.effort, selection, seed):
                    file.writelines(
                        json.dumps(r) + "\n" for e in collected.kept for r in records(e)
                    )
                    own.update(solved=int(bool(collected.kept)), kept=len(collected.kept))
                    own.update(accepted=collected.accepted, masked=collected.masked)
                progress.update(first + len(some), len(problems), {})
    return counts


def _number(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return number
