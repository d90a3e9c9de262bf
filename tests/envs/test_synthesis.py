import json
import re
from graphlib import TopologicalSorter
from random import Random

import pytest

from k3.cli.main import main
from k3.envs import call, say
from k3.envs.synthesis import PASSAGE_CHARACTERS, ConceptGraph, Writer, passages, write_questions
from k3.envs.world import Article, Library, coined

FACT = "Lake Orm is 42 metres deep."
GOOD = {"question": "How many metres deep is Lake Orm?", "answer": 42, "quotes": [FACT]}


def test_the_graph_reuses_nodes_and_never_closes_a_cycle():
    graph, rng = ConceptGraph(), Random(0)
    for _ in range(300):
        name = rng.choice((str.upper, str.lower))(rng.choice("bcdefghij"))
        graph.add(name, rng.choice([None, *graph.parents]))
    assert len(graph.parents) == 9
    assert max(map(len, graph.parents.values())) > 1
    order = list(TopologicalSorter(graph.parents).static_order())
    lineage = graph.lineage(order[-1])
    assert all(lineage.index(p) < lineage.index(n) for n in lineage for p in graph.parents[n])


def test_passages_are_bounded_and_lose_no_word():
    text = "\n\n".join(" ".join(coined(Random(n), n * 40)) for n in range(1, 8))
    pieces = [passage.text for passage in passages([Article("t", text)])]
    assert max(map(len, pieces)) <= PASSAGE_CHARACTERS + 1
    assert " ".join(pieces).split() == text.split()


@pytest.mark.parametrize(
    ("changes", "second", "why"),
    [
        ({}, "Answer: 42", "asked before"),
        ({}, "Answer: 24", "second reading"),
        ({"quotes": "one"}, "42", "not the JSON"),
        ({"quotes": []}, "42", "no quotation states"),
        ({"answer": 4}, "4", "no quotation states"),
        ({"quotes": ["Lake Orm is 42 fathoms deep."]}, "42", "not in the corpus"),
        ({"question": "Is Lake Orm 42 or 43 deep?"}, "42", "gives its answer away"),
        ({"question": "What does the passage say?"}, "42", "stand alone"),
        ({"answer": "Yes"}, "Yes", "can be guessed"),
    ],
)
def test_a_question_is_kept_only_if_it_can_be_checked(changes, second, why):
    def model(messages, seed):
        written = f"Here {{it}} is:\n```json\n{json.dumps(GOOD | changes)}\n```"
        return say(second if "question" in json.loads(messages[1].text) else written)

    graph = ConceptGraph()
    graph.add("lakes", None)
    written = write_questions(Library([Article("", FACT)]), graph, Writer(model), 2, seed=0)
    assert len(written.problems) == (why == "asked before")
    assert [why in reason for reason in written.rejected] == [True]


def test_a_corpus_becomes_a_file_that_search_and_knowledge_play(
    tmp_path, endpoint, problems, outcome, capsys
):
    (corpus := tmp_path / "corpus").mkdir()
    for depth, lake in enumerate(coined(Random(0), 40), 100):
        (corpus / f"{lake}.txt").write_text(f"Lake {lake} is {depth} metres deep. It is cold.")

    def respond(request):
        given = json.loads(request["messages"][1]["content"])
        facts = re.findall(r"(Lake (\w+) is (\d+) metres deep\.)", " ".join(given["passages"]))
        if "path" in given:
            names = [lake for _, lake, _ in facts] if given["path"] else ["lakes", "unicorns"]
            return json.dumps({"concepts": [*names, "LAKES"]})
        if "question" in given:
            return next(f"Answer: {depth}" for _, lake, depth in facts if lake in given["question"])
        quote, lake, depth = facts[request["seed"] % len(facts)]
        return json.dumps({"question": f"How deep is {lake}?", "answer": depth, "quotes": [quote]})

    out, graph = str(tmp_path / "out.jsonl"), tmp_path / "graph.json"
    command = ["env", "synthesize", str(corpus), out, "--model", "m", "--url", endpoint(respond)]
    main([*command, "--count", "5", "--graph", str(graph), "--json"])
    assert json.loads(capsys.readouterr().out)["kept"] == 5
    parents = json.loads(graph.read_text())["parents"]
    assert parents.pop("lakes") == []
    assert all((corpus / f"{lake}.txt").exists() for lake in parents)
    assert len(parents) >= 4
    (problem,) = problems("search", file=out)
    env, (_, question) = problem.start()
    hits = env.step(call("search", query=question.text)).messages[0].text
    depth = re.search(r"(\d+) metres", hits)[1]
    assert env.step(say(depth)).reward == 1
    assert outcome(problems("knowledge", file=out)[0], [say(depth)]).reward == 1
    with pytest.raises(SystemExit, match="2"):
        main(command)
    assert "must be a new file" in capsys.readouterr().err
