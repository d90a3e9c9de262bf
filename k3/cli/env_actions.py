"""What `k3 env` does, apart from its arguments, so that `k3 --help` imports none of it."""

import json
import re
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

from pydantic import TypeAdapter, ValidationError

from k3.chat.openai import message_to_openai
from k3.cli.options import print_json
from k3.config import load_recipe, load_site
from k3.config.client import LanguageModelConfig
from k3.config.data import Columns
from k3.config.document import Origin, parse
from k3.config.modules import use_folder
from k3.config.site import home
from k3.config.tasks import EnvConfig
from k3.envs import play as playing
from k3.envs.play import client_policy
from k3.envs.proof import Proof, prove
from k3.envs.synthesis import Writer, grow, passages, write_questions
from k3.envs.task import BUILT_IN, PROMPTS, draw, env_class, tasks_of
from k3.envs.trial import PROBLEMS, check_entry, try_rewards
from k3.envs.world import Article, Library
from k3.errors import UserError, visible
from k3.infer.client import open_language_model
from k3.pipeline.models import find_model, model_folder
from k3.pipeline.report.terminal import console, table
from k3.records.message import Message
from k3.records.store import Store

GRAPH_VERSION = 1
SHOWN_CHARACTERS = 4000


def check(args: Namespace) -> None:
    sandbox, verdicts = load_site(args.site).compute.sandbox, []
    with redirect_stdout(sys.stderr):
        judge = _judge(args)
        for place, entry in _entries(args).items():
            try:
                check_entry(entry, place, sandbox)
            except UserError as error:
                if args.env or args.recipe:
                    raise
                verdicts.append(Proof(entry.name, "reference", None, False, str(error)))
                continue
            if entry.name == PROMPTS:
                try_rewards(list(islice(draw(entry, None, Random(0)), args.problems or PROBLEMS)))
                note = "reward functions have no reference; each was called, and gave numbers"
                verdicts.append(Proof(place, "trial", None, True, note))
                continue
            chosen = args.level or args.recipe or entry.file
            levels = [entry.level] if chosen else range(1, env_class(entry.name).levels + 1)
            sources = [entry.model_copy(update={"level": level}) for level in levels]
            print(f"proving {entry.name}")
            verdicts += prove(sources, sandbox, judge, args.problems)
    if args.json:
        print_json([{k: v for k, v in vars(one).items() if k != "note"} for one in verdicts])
        for one in verdicts:
            if one.note:
                print(f"{one.env}, {one.policy}: {one.note}", file=sys.stderr)
    else:
        rows = table("environment", "policy", "score", "ok", "note", right=("score",))
        for one in verdicts:
            score = "" if one.score is None else f"{one.score:.2f}"
            cells = (one.env, one.policy, score, "yes" if one.ok else "NO", one.note)
            rows.add_row(*cells, style=None if one.ok else "red")
        console().print(rows)
    if not all(one.ok for one in verdicts):
        sys.exit(1)


def play(args: Namespace) -> None:
    sandbox, episodes = load_site(args.site).compute.sandbox, list[dict[str, Any]]()
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        (place, entry), *_ = _entries(args).items()
        check_entry(entry, place, sandbox)
        judge, policy = _judge(args), client_policy(open_language_model(_model(args, args.model)))
        if env_class(entry.name).needs_judge and not judge:
            raise UserError(f"only a judge can score {entry.name}; give --judge or --recipe")
        # A file that is only being tried may be too short to have a development split.
        drawn = draw(entry, None if args.file else "dev", Random(args.seed))
        for problem in islice(drawn, args.episodes):
            contexts: list[list[dict[str, Any]]] = [[]]
            for step in playing.play(problem, policy, sandbox):
                if step.fresh:
                    contexts.append([])
                contexts[-1] += map(message_to_openai, step.messages)
                if not args.json:
                    _show(step.messages, step.fresh)
            reward = playing.final_reward(step, judge)
            episodes.append({"env": entry.name, "reward": reward, "contexts": contexts})
            print(f"Reward: {reward:.3g}\n")
    if args.json:
        print_json(episodes)
    elif len(episodes) > 1:
        mean = sum(episode["reward"] for episode in episodes) / len(episodes)
        print(f"Mean reward of {len(episodes)} episodes: {mean:.3g}")


def synthesize(args: Namespace) -> None:
    from k3.data.read.documents import read_documents

    for path in map(Path, filter(None, (args.out, args.graph))):
        if path.exists() or not path.parent.is_dir():
            raise UserError(f"{path}: must be a new file in a folder that exists")
    config = _model(args, args.model)
    writer = Writer(open_language_model(config, home() / "synthesis"), config.concurrency)
    documents = (Article(Path(d.place.file).stem, d.text) for d in read_documents(args.corpus))
    library = Library(passages(documents))
    print(f"growing a graph over {len(library.documents)} passages", file=sys.stderr)
    graph = grow(library, writer, args.concepts, args.seed)
    if not graph.parents:
        raise UserError(f"{args.model} named no concept of {args.corpus}; try a stronger model")
    print(f"writing questions on {len(graph.parents)} concepts", file=sys.stderr)
    written = write_questions(library, graph, writer, args.count, args.seed)
    rejected = "; ".join(f"{why}: {count}" for why, count in written.rejected.most_common())
    if not written.problems:
        raise UserError(f"{args.model} wrote no question that can be checked ({rejected})")
    Path(args.out).write_text("".join(json.dumps(row) + "\n" for row in written.problems))
    if args.graph:
        document = {"version": GRAPH_VERSION, "parents": graph.parents}
        Path(args.graph).write_text(json.dumps(document, indent=2) + "\n")
    kept = len(written.problems)
    if args.json:
        print_json({"concepts": len(graph.parents), "kept": kept, "rejected": written.rejected})
    else:
        print(f"{args.out} has {kept} of the {args.count} questions asked for.")
        print(f"Rejected: {rejected or 'none'}")


def _entries(args: Namespace) -> dict[str, EnvConfig]:
    """By where each was given."""
    changes = {key: vars(args)[key] for key in ("level", "file") if vars(args)[key]}
    if args.options:
        changes["options"] = parse(args.options, Origin("--options", Path(), 0)).plain()
        if not isinstance(changes["options"], dict):
            raise UserError("--options: expected a mapping, such as '{lines: 99}'")
    if args.columns:
        given = parse(args.columns, Origin("--columns", Path(), 0)).plain()
        try:
            changes["columns"] = TypeAdapter(Columns).validate_python(given)
        except ValidationError as error:
            raise UserError(f"--columns: {error.errors()[0]['msg']}") from None
    if changes and not args.env:
        raise UserError(f"--{next(iter(changes))} needs ENV")
    if args.sets and not args.recipe:
        raise UserError("--set needs --recipe")
    if ":" in (args.env or "") and not args.recipe:
        use_folder(Path.cwd(), [args.env])
    found = {name: EnvConfig(name=name) for name in ([args.env] if args.env else BUILT_IN)}
    if args.recipe:
        found = {
            task.key(index): entry
            for task in tasks_of(load_recipe(args.recipe, args.sets).tasks)
            for index, entry in enumerate(task.sources)
            if args.env in (None, entry.name, task.domain)
        }
        if not found:
            raise UserError(f"{args.recipe}: no entry under `tasks` has the name {args.env}")
    return {place: entry.model_copy(update=changes) for place, entry in found.items()}


def _model(args: Namespace, name: str) -> LanguageModelConfig:
    store = Store(load_site(args.site).store_url)
    # Any other bare name may be one of the Hub's, such as `gpt2`.
    stage = re.split("[/@]", name)[0]
    if not (args.url or Path(name).is_dir()) and stage in store.volume.names(""):
        name = str(model_folder(store, find_model(store, name)))
    where = "folder" if not args.url and Path(name).is_dir() else "model"
    keys = ("url", "api_key_env", "temperature", "max_tokens")
    try:
        return LanguageModelConfig(**{where: name}, **{k: vars(args)[k] for k in keys if k in args})
    except ValidationError as error:
        fault = error.errors()[0]
        option = "".join(f"--{key}: ".replace("_", "-") for key in fault["loc"])
        raise UserError(f"{option}{fault['msg']}") from error


def _judge(args: Namespace) -> playing.WorkScorer | None:
    recipe = load_recipe(args.recipe, args.sets) if args.recipe else None
    if not args.judge and not (recipe and recipe.judge):
        return None
    from k3.cli.options import recipe_judge
    from k3.config.rl import JudgeConfig
    from k3.rl.judges import open_judge, score_one

    site = load_site(args.site)
    if recipe and not args.judge:
        opened = recipe_judge(recipe, site)
    else:
        opened = open_judge(JudgeConfig(generative=_model(args, args.judge)), site.compute, None)
    assert opened
    return partial(score_one, opened)


def _show(messages: tuple[Message, ...], fresh: bool) -> None:
    """A model's text must not steer the terminal, so control characters are spelled out."""
    lines = ["(The history is replaced by what follows.)\n"] * fresh
    for message in messages:
        parts = (message.content,) if isinstance(message.content, str) else message.content
        text = " ".join(p if isinstance(p, str) else "[image]" for p in parts)
        if (cut := len(text) - SHOWN_CHARACTERS) > 0:
            half = SHOWN_CHARACTERS // 2
            text = f"{text[:half]}\n[{cut} characters are not shown]\n{text[-half:]}"
        calls = [
            f"→ {c.name} {json.dumps(c.arguments, ensure_ascii=False)}" for c in message.tool_calls
        ]
        body = [message.thinking and f"(thinking) {message.thinking}", text, *calls]
        lines += [f"── {message.role} {message.name or ''}".rstrip(), *filter(None, body), ""]
    for line in lines:
        print(visible(line), flush=True)
