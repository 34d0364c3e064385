import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rl_training.replay.sequences import NONE, Sequences

STEP = st.tuples(st.integers(0, 1), st.sampled_from(["", "", "", "", "", "done", "cut"]))


@given(
    st.lists(STEP, min_size=1, max_size=60),
    st.integers(1, 25),
    st.integers(1, 5),
    st.integers(0, 3),
    st.integers(1, 3),
)
def test_sequences_and_targets_match_slicing_each_episode(steps, capacity, length, burn_in, n_step):
    """Step number k has the reward k."""
    sequences, running, episode_of = Sequences(capacity, 1, length, burn_in, n_step), [[], []], {}
    for number, (env, ending) in enumerate(steps):
        sequences.add(number, running[env][-1] if running[env] else NONE, np.float32([number]))
        running[env].append(number)
        episode_of[number] = running[env]
        if ending:
            running[env] = []
    live = np.arange(len(steps))[-capacity:]
    spans = sequences.spans(live % capacity)
    numbers = sequences.memory[spans.rows, 0].astype(int)
    dones = np.array([ending == "done" for _, ending in steps])[numbers]
    targets = sequences.targets(spans, numbers, dones, 0.5)

    for column, drawn in enumerate(live):
        episode, mine = episode_of[drawn], targets.column == column
        learned = numbers[targets.time[mine], column].tolist()
        assert drawn in learned
        assert len(learned) <= length
        assert set(numbers[:, column]) <= set(episode) & set(live)
        first = episode.index(learned[0])
        assert learned == episode[first : first + len(learned)]
        if capacity >= len(steps):
            assert learned == episode[episode.index(drawn) // length * length :][:length]
        before = episode[max(0, first - burn_in) : first]
        assert spans.burned[column] == (0 < burn_in == len(set(before) & set(live)))
        if spans.burned[column]:
            assert sequences.memory[spans.burn_in[:, column], 0].tolist() == before
        for offset, (reward, discount) in enumerate(
            zip(targets.rewards[mine], targets.discounts[mine], strict=True)
        ):
            window = episode[first + offset :][:n_step]
            assert reward == sum(0.5**k * number for k, number in enumerate(window))
            assert discount == 0.5 ** len(window) * (steps[window[-1]][1] != "done")
