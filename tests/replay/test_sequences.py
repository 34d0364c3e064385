import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rl_training.algorithms import DQNSettings
from rl_training.replay.links import NONE
from rl_training.replay.replay import AgentReplay
from rl_training.replay.sequences import Sequences
from rl_training.replay.windows import Windows
from rl_training.spaces.layout import ObsLayout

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
    settings = DQNSettings(buffer_capacity=capacity, n_step=n_step, gamma=0.5)
    replay, running, episode_of = AgentReplay(settings, ObsLayout(1), 2, 1), [[], []], {}
    replay.open()
    links = replay.links
    for number, (env, ending) in enumerate(steps):
        links.add(number, running[env][-1] if running[env] else NONE, np.float32([number]))
        replay.fields.rewards[number % capacity] = number
        replay.fields.terminated[number % capacity] = ending == "done"
        running[env].append(number)
        episode_of[number] = running[env]
        if ending:
            running[env] = []
    live = np.arange(len(steps))[-capacity:]
    sequences = Sequences(links, length, burn_in, n_step)
    spans, windows = sequences.spans(live % capacity), Windows(replay, length * len(live), 0)
    numbers = links.memory[spans.rows, 0].astype(int)
    samples = sequences.gather(live % capacity, np.ones(len(live)), windows, padded=False)

    for column, drawn in enumerate(live):
        episode, mine = episode_of[drawn], (slice(spans.lengths[column]), column)
        learned = links.memory[samples["first_rows"][mine], 0].astype(int).tolist()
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
            assert links.memory[spans.burn_in[:, column], 0].tolist() == before
        for offset, (reward, discount) in enumerate(
            zip(samples["rewards"][mine], samples["discounts"][mine], strict=True)
        ):
            window = episode[first + offset :][:n_step]
            assert reward == sum(0.5**k * number for k, number in enumerate(window))
            assert discount == 0.5 ** len(window) * (steps[window[-1]][1] != "done")
