from collections import defaultdict, deque
from itertools import accumulate, product

import pytest

from k3.model.parallel.pipeline import Pass, _order, programs, simulate

SHAPES = [(ranks, virtual) for ranks in (2, 3, 4, 8) for virtual in (1, 2, 3)]


@pytest.mark.parametrize(("ranks", "virtual"), SHAPES)
def test_no_rank_waits_for_ever_even_if_every_message_blocks(ranks, virtual):
    stages = ranks * virtual
    for batches, trained_from in product((0, 1, ranks - 1, ranks + 1, 3 * ranks), (0, 1, stages)):
        queues = [list(program) for program in programs(ranks, virtual, batches, trained_from)]
        computed, delivered = [], set()
        while any(queues):
            left = sum(map(len, queues))
            for queue in filter(None, queues):
                action, work = queue[0] if queue else (None, None)
                if action == "compute":
                    source = work._replace(stage=work.stage + (1 if work.backward else -1))
                    assert source in delivered or source.stage in (-1, stages)
                    assert not work.backward or work._replace(backward=False) in computed
                    computed.append(queue.pop(0)[1])
                elif action == "send" and queues[work.next_stage % ranks][0] == ("receive", work):
                    assert work in computed
                    delivered.add(work)
                    del queue[0], queues[work.next_stage % ranks][0]
            assert sum(map(len, queues)) < left
        every = map(Pass._make, product(range(batches), range(stages), (False, True)))
        assert sorted(computed) == [p for p in every if not p.backward or p.stage >= trained_from]


@pytest.mark.parametrize(("ranks", "virtual"), SHAPES)
def test_the_bubble_and_the_batches_in_flight_are_those_of_interleaved_1f1b(ranks, virtual):
    batches = 4 * ranks
    orders = [_order(rank, ranks, virtual, batches) for rank in range(ranks)]
    end = max(end for _, end in simulate(orders, ranks * virtual).values())
    assert end == 3 * (batches * virtual + ranks - 1)
    in_flight = max(accumulate(-1 if work.backward else 1 for work in orders[0]))
    assert in_flight == (ranks if virtual == 1 else ranks * virtual + ranks - 1)


def step_time(ranks, virtual, batches, message):
    """With recomputation, and a link for each rank that carries one message at a time."""
    computes, links = [], []
    for program in programs(ranks, virtual, batches, 0):
        computes.append(deque(program))
        links.append(deque(work for action, work in program if action != "compute"))
    now, free, posted, arrived = [0] * ranks, [0] * ranks, defaultdict(list), {}
    while any(computes):
        for rank, queue in enumerate(computes):
            while queue:
                action, work = queue[0]
                source = work._replace(stage=work.stage + (1 if work.backward else -1))
                if action != "compute":
                    posted[work].append(now[rank])
                elif source in arrived or source.stage in (-1, ranks * virtual):
                    now[rank] = max(now[rank], arrived.get(source, 0)) + 1 + 2 * work.backward
                else:
                    break
                queue.popleft()
        for link in filter(None, links):
            work = link[0]
            a, b = work.stage % ranks, work.next_stage % ranks
            if len(posted[work]) == 2 and links[a][0] == links[b][0]:
                free[a] = free[b] = arrived[work] = max(*posted[work], free[a], free[b]) + message
                links[a].popleft(), links[b].popleft()
    return max(now)


@pytest.mark.parametrize(("ranks", "virtual"), [(2, 2), (3, 3), (7, 3), (16, 2)])
def test_interleaving_hides_most_of_the_messages_time(ranks, virtual):
    batches, message = 8 * ranks, 0.25
    slots = batches * virtual + ranks - 1
    assert step_time(ranks, virtual, batches, 0) == 4 * slots
    assert step_time(ranks, virtual, batches, message) - 4 * slots < 0.2 * 2 * message * slots
