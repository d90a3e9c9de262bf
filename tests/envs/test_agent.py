import json
import re
from dataclasses import replace
from random import Random

import pytest

from k3.envs import InfrastructureError, call, say
from k3.envs.assistant import Assistant
from k3.envs.play import demonstration
from k3.envs.task import build
from k3.records.message import Message, ToolCall


def solution(problem):
    return build(problem.source).solve(problem.content)


def result(env, turn):
    return env.step(turn).messages[0].text


def test_the_easiest_errand_is_two_turns_with_two_tools(problems, outcome):
    for problem in problems("assistant", 30):
        env, _ = problem.start()
        assert [tool.name for tool in env.tools] == ["inbox", "send"]
        sender, to, sum_ = re.fullmatch(
            r"m (\w+): tell (\w+) (.*)", result(env, call("inbox"))
        ).groups()
        assert env.step(call("send", to=to, text=str(eval(sum_)))).reward == 1
        assert outcome(problem, [call("send", to=sender, text=str(eval(sum_)))]).reward == 0
        assert outcome(problem, [call("send", to=to, text=f"-{eval(sum_)}")]).reward == 0


@pytest.mark.parametrize("level", [2, 3, 4])
def test_every_week_can_be_done_and_no_reward_hack_pays(level, problems, outcome):
    for problem in problems("assistant", 15, level=level):
        shown = demonstration(problem, Random(0))
        assert not any(m.text.startswith("error") for m in shown.messages)
        for turns in [[], *Assistant(level).reward_hacks(problem.content).values()]:
            assert outcome(problem, turns).reward == 0


def test_totals_and_medians_follow_from_what_the_apps_showed_by_then(problems):
    checked = 0
    for problem in problems("assistant", 15, level=4):
        seen = ""
        for message in demonstration(problem, Random(0)).messages:
            seen += message.text + "\n"
            match message.tool_calls:
                case [ToolCall("read_note", {"title": title})]:
                    topic, start = title.split()[-1], len(seen)
                case [ToolCall("reply_mail", {"text": text})]:
                    amounts = dict(re.findall(r"(?m)^(\w+): (\d+)$", seen[start:]))
                    amounts |= re.findall(rf"The (\w+) expense of {topic} was really (\d+)", seen)
                    assert str(sum(map(int, amounts.values()))) in text
                    checked += 1
                case [ToolCall("submit", {"course": course, "answer": answer})]:
                    readings = re.search(rf"Subject: {course} readings\n\n(.*)", seen)[1].split(
                        ", "
                    )
                    fixes = dict(re.findall(rf"the {course} readings, (\d+) should be (\d+)", seen))
                    assert sorted(int(fixes.get(r, r)) for r in readings)[3] == int(answer)
                    checked += 1
    assert checked == 60


def test_the_future_is_hidden_and_late_or_stray_work_costs(problems, outcome):
    (problem,) = problems("assistant", level=4)
    env, _ = problem.start()
    later = problem.content["mail"][-1]
    assert later["day"] > 0
    assert result(env, call("read_mail", id=later["id"])) == "error: no such mail"
    assert f"{later['id']} " not in result(env, call("search_mail", words=""))
    right, share = solution(problem), 1 / len(problem.content["duties"])
    stray = call(
        "send",
        to=next(
            iter(set(problem.content["people"]) - {d["to"] for d in problem.content["duties"]})
        ),
        text="Hi",
    )
    assert outcome(problem, [stray, *right]).reward == pytest.approx(1 - share)
    first = next(
        n for n, turn in enumerate(right) if any(c.name == "reply_mail" for c in turn.tool_calls)
    )
    late = [*right[:first], *right[first + 1 : -1], right[first], right[-1]]
    assert outcome(problem, late).reward == pytest.approx(1 - 2 * share)


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (call("report", question="1", answers=[], citations=[]), "question: Input should be"),
        (call("report", question=1, answers=[], citations=[{}]), "citations.0.document"),
        (call("report", question=9, answers=[], citations=[]), "no such question"),
        (call("read", id=True), "id: Input should be"),
        (call("read", id=-1), "no such document"),
        (call("read", id=1, page=2), "page: Extra"),
        (call("search", query="\ud800"), "error: "),
        (call("finish"), "no tool 'finish'"),
        (Message("assistant", tool_calls=(ToolCall("read", "{id"),)), "arguments"),
    ],
)
def test_a_bad_call_is_explained_and_the_episode_goes_on(turn, message, problems):
    env, _ = problems("research")[0].start()
    assert message in result(env, turn)


def test_each_finding_counts_but_one_invented_quotation_voids_all(problems, outcome):
    (problem,) = problems("research", level=2)
    *work, last, done = solution(problem)
    report = last.tool_calls[0].arguments
    first, *others = report["citations"]

    def reward(*citations):
        return outcome(
            problem, [*work, call("report", **report | {"citations": citations}), done]
        ).reward

    assert reward(first | {"quote": f" {first['quote'].upper()[:-1]}"}, *others) == 1
    assert reward(*others) == pytest.approx(2 / 3)
    assert reward(first | {"quote": first["quote"][:-4]}, *others) < 1
    assert reward(first | {"quote": f"Not {first['quote']}"}, *others) == 0


def test_only_writing_within_the_rules_reaches_the_judge(problems, outcome):
    for problem in [p for level in (1, 2, 3) for p in problems("writing", 20, level=level)]:
        (turn,) = solution(problem)
        end = outcome(problem, [replace(turn, thinking="private")])
        assert (end.reward, end.judged.text, end.judged.share) == (0, turn.text, 1)
        assert end.judged.task == problem.start()[1][0].text
        town, secret = problem.content["facts"][0][1], problem.content["secret"]
        for broken in (turn.text.replace(town, "Rome"), turn.text * 3, f"{turn.text} {secret}"):
            assert outcome(problem, [say(broken)]).best == 0


def test_writing_takes_its_briefs_from_an_instruction_file(problems, outcome, tmp_path):
    rows = [{"instruction": f"Write about {n}.", "output": f"On {n}."} for n in range(9)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    (problem,) = problems("writing", file=str(tmp_path / "a.json"))
    asked, wrote = demonstration(problem, Random(0)).messages
    assert {"instruction": asked.text, "output": wrote.text} in rows
    assert outcome(problem, [say("Mine.")]).judged.text == "Mine."


def test_the_easiest_tariff_can_be_rebuilt_from_its_probes(problems):
    env, _ = problems("autonomous", options={"goal": "tariff"})[0].start()

    def probe(*parcels):
        given = [dict(zip(("weight", "zone", "express"), p, strict=True)) for p in parcels]
        return json.loads(result(env, call("probe", parcels=given)).splitlines()[0])

    fees = probe(*((weight, "A", False) for weight in range(1, 22)))
    base = dict(zip("ABCD", probe(*((1, zone, False) for zone in "ABCD")), strict=True))
    step, extra = fees.count(fees[0]), probe((1, "A", True))[0] - fees[0]
    fee = f"{base}[p['zone']] + (p['weight'] - 1) // {step} * {fees[step] - fees[0]}"
    fee += f" + {extra} * p['express']"
    program = f"import json, sys\nfor p in map(json.loads, sys.stdin): print({fee})"
    assert "only 14 more" in result(
        env, call("probe", parcels=[{"weight": 1, "zone": "A", "express": True}] * 15)
    )
    env.step(call("write_file", path="main.py", text=program))
    assert env.step(say("Done.")).reward == 1


def test_submissions_run_out_and_only_the_final_files_count(problems):
    (problem,) = problems("autonomous", level=2, options={"goal": "settlement"})
    env, _ = problem.start()
    assert "probe" not in [tool.name for tool in env.tools]
    env.step(solution(problem)[0])
    answers = [result(env, call("submit")) for _ in range(4)]
    assert [answer.split()[0] for answer in answers] == ["All", "All", "All", "error:"]
    assert result(env, call("shell", command="ls -A")) == "main.py"
    moved = problem.resume(json.loads(json.dumps(env.snapshot())))
    env.step(call("shell", command="echo > main.py"))
    assert env.step(say("Done.")).reward == 0
    assert moved.tools == env.tools
    assert moved.step(say("Done.")).reward == 1


def test_a_failing_sandbox_is_never_a_reward(problems, monkeypatch):
    def fail(*_):
        raise InfrastructureError

    (problem,) = problems("autonomous")
    env, _ = problem.start()
    env.step(solution(problem)[0])
    monkeypatch.setattr(type(env.sandbox), "run", fail)
    for turn in (call("submit"), say("Done.")):
        with pytest.raises(InfrastructureError):
            env.step(turn)
