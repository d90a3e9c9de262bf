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
