"""Talk to a model, or ask it one thing with --prompt."""

import json
import math
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from k3.artifacts.store import Store
from k3.cli.options import add_model
from k3.config import load_site
from k3.config.tasks import EFFORTS
from k3.errors import UserError
from k3.launch.models import find_model, model_folder
from k3.launch.report import console, harmless
from k3.records.message import Message


def configure(parser: ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("--prompt", help="print the reply to this, and leave")
    add("--effort", choices=EFFORTS, default="max", help="reasoning effort (default: max)")
    add(
        "--image",
        dest="images",
        action="append",
        default=[],
        metavar="PATH",
        help="a picture for the first message; repeatable",
    )
    add("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    add("--max-tokens", type=int, default=256, help="longest reply (default: %(default)s)")
    add("--no-draft", dest="draft", action="store_false", help="turn speculative decoding off")
    add("--seed", type=int, default=0, help="seed of the sampler (default: %(default)s)")


def execute(args: Namespace) -> None:
    if not 0 <= args.temperature < math.inf:
        raise UserError(f"--temperature must be 0 or more, not {args.temperature}")
    if args.max_tokens < 1:
        raise UserError(f"--max-tokens must be 1 or more, not {args.max_tokens}")
    site = load_site(args.site)
    store = Store(site.store_url)
    folder = model_folder(store, find_model(store, args.model))
    from k3.chat.pictures import read_picture
    from k3.infer.conversation import Conversation

    pictures = tuple(read_picture(path) for path in args.images)
    conversation = Conversation(
        folder,
        site.compute,
        effort=args.effort,
        temperature=args.temperature,
        max_tokens=args.max_tokens,
        draft=args.draft,
        seed=args.seed,
    )
    for text in _typed() if args.prompt is None else [args.prompt]:
        print_reply(conversation.say(text, pictures).message)
        pictures = ()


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
