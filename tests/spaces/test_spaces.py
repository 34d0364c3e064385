import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

import rl_training
from rl_training.config.train import AgentOptions
from rl_training.errors import CheckpointError, ConfigError, InputError
from rl_training.networks import encoders, register_encoder
from rl_training.spaces.observations import observations_for
from tests.helpers import ALGORITHMS, is_continuous, parameters, stored_arrays
from tests.tasks import Sampler

VECTOR, IMAGE = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (12, 10, 3), np.uint8)
VECTORS = [
    spaces.Box(-1, 1, (), np.float64),
    spaces.Box(-9, 9, (2, 3), np.int16),
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[1, 0], [-3, 7]]),
    spaces.MultiBinary([2, 2]),
    spaces.Tuple([spaces.Discrete(3), spaces.Dict(a=VECTOR, b=spaces.MultiBinary(1))]),
]
IMAGES = [
    IMAGE,
    spaces.Box(0, 1, (10, 10, 4), bool),
    spaces.Box(0, 255, (40, 40), np.uint8),
    spaces.Box(0, 1, (3, 32, 32), np.float32),
    spaces.Box(0, 255, (2, 12, 10, 3), np.uint8),
    spaces.Dict(left=IMAGE, right=spaces.Box(0, 5, (1, 7, 7), np.uint8), speed=VECTOR),
]
BOXES = [
    spaces.Box(1, 2, (2, 2), np.float64),
    spaces.Box(-1, 3, (), np.float32),
    spaces.Box(0, 9, (2,), np.int32),
]
CHOICES = [spaces.Discrete(3, start=-7), spaces.MultiDiscrete([2, 3], start=[1, -1]), None]
CASES = [
    *[("dqn", space, None) for space in VECTORS + IMAGES],
    *[
        (algo, *pair)
        for algo in ALGORITHMS
        for pair in zip(
            (VECTORS[-1], VECTOR, IMAGES[-1]),
            BOXES if is_continuous(algo) else CHOICES,
            strict=True,
        )
    ],
    ("sac", IMAGE, VECTOR),
]


@pytest.mark.parametrize(("algo", "observations", "actions"), CASES, ids=lambda v: str(v)[:30])
def test_a_space_trains_resumes_and_predicts(small, algo, observations, actions):
    def env():
        return Sampler(observations, actions)

    whole, parted = (small(algo, env=env, num_envs=2, total_timesteps=50) for _ in "ab")
    whole.learn()
    resumed = rl_training.load(parted.learn(31).run_dir, env=env)
    resumed.learn()
    assert parameters(resumed) == parameters(whole)
    assert env().action_space.contains(resumed.predict(observations.sample()))
    batch = resumed.predict(batch_space(observations, 5).sample())
    assert batch_space(env().action_space, 5).contains(batch)


def test_features_are_numbers_and_one_hots_in_the_spaces_order():
    space = spaces.Tuple([spaces.Discrete(3, start=5), VECTOR, spaces.MultiDiscrete([2, 2])])
    assert observations_for(space).encode((6, [0.5, -1], [1, 0])).tolist() == [
        0,
        1,
        0,
        0.5,
        -1,
        0,
        1,
        1,
        0,
    ]


def test_an_image_is_the_same_with_channels_first_or_last():
    first, image = spaces.Box(0, 255, (3, 12, 10), np.uint8), IMAGE.sample()
    expected = observations_for(first).encode(image.transpose(2, 0, 1))
    np.testing.assert_array_equal(observations_for(IMAGE).encode(image), expected)


def test_an_image_inside_a_dict_stays_uint8(small):
    model = small(env=lambda: Sampler(spaces.Dict(image=IMAGE, speed=VECTOR)), eval_interval=0)
    arrays = stored_arrays(model.learn(10).checkpoint_path)
    replay = model.agent.replay
    features, (images,) = replay.fields.obs[:4], replay.images(np.arange(4), False)
    assert (features.shape, images.shape, images.dtype) == ((4, 2), (4, 3, 12, 10), np.uint8)
    assert len(arrays["agent/core/experience/replay/images/0/frames"]) <= 13 * 360


@pytest.mark.parametrize(
    ("algo", "observations", "actions", "name"),
    [
        ("dqn", spaces.Text(5), None, "Text observations"),
        ("dqn", spaces.Dict(a=spaces.Sequence(VECTOR)), None, "Sequence observations"),
        ("dqn", spaces.Dict(), None, "empty"),
        ("dqn", VECTOR, spaces.Text(2), "Text actions"),
        ("dqn", VECTOR, spaces.MultiDiscrete([50, 50]), "2,500 combinations"),
        ("td3", VECTOR, spaces.Tuple([spaces.Discrete(10**9)]), "1 to 1,024 choices"),
    ],
)
def test_other_spaces_are_refused_by_name(small, algo, observations, actions, name):
    with pytest.raises(ConfigError, match=name):
        small(algo, env=lambda: Sampler(observations, actions))


@pytest.mark.parametrize(
    ("space", "obs", "cause"),
    [
        (spaces.Discrete(3, start=1), 0, "from 1 to 3"),
        (spaces.Dict(a=VECTOR), {"b": [0, 0]}, "no part 'a'"),
        (spaces.Dict(a=VECTOR), {"a": [0]}, r"\['a'\] has shape"),
        (IMAGE, np.full(IMAGE.shape, 300), "from 0 to 255"),
        (IMAGE, np.full(IMAGE.shape, 0.5), "not 0 to 1"),
        (IMAGE, np.full(IMAGE.shape, np.nan), "NaN"),
    ],
)
def test_an_observation_that_cannot_be_encoded_is_named(space, obs, cause):
    with pytest.raises(InputError, match=cause):
        observations_for(space).encode(obs)


@pytest.mark.parametrize(
    ("name", "size"),
    [("auto", 3136), ("nature", 3136), ("small", 576), ("wide", 25088), ("motion", 800)],
)
def test_the_encoders_sizes_on_atari(name, size):
    layout = observations_for(spaces.Box(0, 255, (4, 84, 84), np.uint8)).layout
    assert encoders.Encoder(layout, name).size == size


class Projection(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.register_buffer("matrix", torch.randn(int(np.prod(shape)), 6))
        self.rest = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(6, 5))

    def forward(self, x):
        return self.rest(x.view(len(x), -1) @ self.matrix)


@pytest.mark.parametrize("space", [IMAGE, VECTOR])
def test_a_registered_encoder_is_trained_and_saved_by_name(small, space, monkeypatch):
    monkeypatch.setattr(encoders, "_REGISTERED", {})
    register_encoder("projection", Projection)
    model = small(env=lambda: Sampler(space), algo_kwargs={"encoder": "projection"})
    model.agent.reset_nets_and_opts()  # so that the seed alone cannot bring the buffer back
    layer, obs = model.agent.networks["q"].encoder.parts[0].rest[1], space.sample()
    before = layer.weight.clone()
    path = model.learn(50).checkpoint_path
    assert not torch.equal(layer.weight, before)
    np.testing.assert_array_equal(rl_training.load(path).q_values(obs), model.q_values(obs))
    encoders._REGISTERED.clear()
    with pytest.raises(CheckpointError, match="--import"):
        rl_training.load(path)


@pytest.mark.parametrize("name", ["auto", "nature", "small"])
def test_an_encoder_sees_every_pixel(name):
    for side in (3, 24, 25, 32, 35, 36, 37, 40, 50, 64, 71, 84):
        layout = observations_for(spaces.Box(0, 255, (1, side, side + 5), np.uint8)).layout
        encoder = encoders.Encoder(layout, name)
        for parameter in encoder.parameters():
            torch.nn.init.constant_(parameter, 0.1)  # so that no ReLU hides a pixel
        image = torch.ones(1, *layout.images[0].shape, requires_grad=True)
        encoder([torch.zeros(1, 0), image]).sum().backward()
        assert (image.grad > 0).all(), side


@pytest.mark.parametrize("shape", [(4, 84, 84), (2, 41, 37, 3), (3, 9, 9, 1)])
def test_the_motion_encoder_convolves_the_newest_frame_and_the_differences(shape):
    layout = observations_for(spaces.Box(0, 255, shape, np.uint8)).layout
    first = encoders.Encoder(layout, "motion").parts[0][0]
    stack = torch.rand(5, *layout.images[0].shape)
    frames = stack.unflatten(1, (shape[0], -1))
    seen = torch.cat([frames[:, -1:], 4 * frames.diff(dim=1)], 1).flatten(1, 2)
    torch.testing.assert_close(first(stack), first.convolution(seen), rtol=0, atol=2e-5)


def test_the_motion_encoder_refuses_a_single_frame():
    layout = observations_for(spaces.Box(0, 255, (64, 64, 3), np.uint8)).layout
    with pytest.raises(ConfigError, match="needs a stack of frames"):
        encoders.Encoder(layout, "motion")


def test_the_atari_network_has_no_padding():
    layout = observations_for(spaces.Box(0, 255, (4, 84, 84), np.uint8)).layout
    layers = encoders.Encoder(layout, "auto").parts[0][:-1:2]
    assert [layer.padding for layer in layers] == [(0, 0)] * 3


@pytest.mark.parametrize("shape", [(50, 40), (64, 64), (4, 50, 40)])
def test_a_window_of_readings_is_not_rounded_unless_an_encoder_is_named(shape):
    window = (space := spaces.Box(0, 1, shape)).sample()
    np.testing.assert_array_equal(observations_for(space).encode(window), window.ravel())
    agent = rl_training.DQNAgent(space, 2, encoder="nature", buffer_capacity=9, backend="torch")
    assert agent.observations.layout.images


def test_an_array_of_objects_is_taken_if_they_are_numbers():
    observations = observations_for(spaces.Box(-9, 9, (3,)))
    assert observations.encode(np.array([0.5, np.int64(2), True], object)).tolist() == [0.5, 2, 1]
    for other in ("1", None):
        with pytest.raises(InputError, match="must be numbers"):
            observations.encode(np.array([0.5, 2, other], object))


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_an_agent_takes_gymnasiums_autoreset_mode(mode):
    for given in (mode, mode.value):
        assert AgentOptions(autoreset=given).autoreset == mode.name.lower()
