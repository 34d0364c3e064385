import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_training.config.reading import read_config, to_yaml
from rl_training.config.train import TrainConfig
from rl_training.errors import ConfigError, InputError
from rl_training.run.spec import resolve

PATH = Path("config.yaml")
CLEAN = """\
# café
algo: n_step_dqn
env_id: CartPole-v1
total_timesteps: 1000000
backend: fused
env_kwargs:
  sutton_barto_reward: false
algo_kwargs:
  learning_rate: 0.0001
  double: true
  hidden_sizes: [32, 32]
"""


def resolved(content):
    PATH.write_bytes(content if isinstance(content, bytes) else content.encode())
    source = read_config(PATH)
    with source.locating_errors():
        return resolve(TrainConfig(**source.values), may_import=False).model_dump(mode="json")


@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_encoding_and_line_ending(encoding, newline):
    assert resolved(CLEAN.replace("\n", newline).encode(encoding)) == resolved(CLEAN)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("false", "café").encode("cp1252"), "line 7: .*Save the file as UTF-8"),
        (CLEAN.replace("false", '"# é"').encode("cp1252"), "line 7: .*Save the file as UTF-8"),
        (CLEAN.encode("utf-16")[:-1], "is not text.*truncated"),
    ],
    ids=["value", "quoted", "cut"],
)
def test_bytes_that_are_not_text_are_never_guessed_at(content, cause):
    with pytest.raises(ConfigError, match=cause):
        resolved(content)


@pytest.mark.parametrize("word", ["NO", "On", "01234"])
def test_a_word_that_an_environment_could_get_in_two_ways_is_refused(word):
    with pytest.raises(ConfigError, match=f'line 7: {word} could be .*"{word}" in quotes'):
        resolved(CLEAN.replace("false", word))
    quoted = resolved(CLEAN.replace("false", f'"{word}"'))
    assert quoted["env_kwargs"]["sutton_barto_reward"] == word
    with pytest.raises(ConfigError, match=f"--set env_kwargs.lights: {word} could be"):
        read_config(PATH).set(f"env_kwargs.lights={word}")


def test_a_column_keeps_a_name_that_looks_like_a_flag():
    PATH.write_text("algo: dqn\ndataset: {path: logs.csv, obs: [on, level], episode: No}\n")
    assert read_config(PATH).values["dataset"] == {
        "path": "logs.csv",
        "obs": ["on", "level"],
        "episode": "No",
    }


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *[
            ("1000000", n)
            for n in ("1e6", "1_000_000", '"1000000"', "'1e6'", "1.0E+6", "1000000.0")
        ],
        *[("0.0001", n) for n in ("1e-4", '"1e-4"', "1.e-4", ".0001")],
        *[("true", word) for word in ("yes", "YES", "On", '"true"', "1")],
        ("false", "False"),
        ("n_step_dqn", "N-Step-DQN"),
        ("CartPole-v1", "cartpole-V1"),
        ("CartPole-v1", "CartPole"),
        ("fused", "Fused"),
        ("algo_kwargs", "Algo_Kwargs"),
        ("double", "DOUBLE"),
        ("[32, 32]", '\n    - &width "32"\n    - *width'),
        ("  double: true", "  <<: {double: true, learning_rate: 1}"),
        ("# café", "---"),
        ("[32, 32]\n", "[32, 32]\n---\n"),
    ],
)
def test_other_spellings_give_the_clean_result(old, new):
    assert resolved(CLEAN.replace(old, new)) == resolved(CLEAN)


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_json(indent):
    assert resolved(json.dumps(resolved(CLEAN), indent=indent)) == resolved(CLEAN)


def test_empty_sections_are_the_defaults():
    bare = "algo: dqn\nenv_id: CartPole-v1\n"
    assert resolved(bare + "algo_kwargs:\nenv_kwargs:\nwrappers:\n") == resolved(bare)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.0001", "0,0001", "line 9: .*comma"),
        ("0.0001", '"0,0001"', "line 9: .*comma"),
        ("false", "9,81", "line 7: .*comma"),
        ("false", "{g: 9,81}", "line 7: .*comma"),
        ("1000000", "1,000,000", "line 4: .*comma"),
        ("1000000", "50.000", "line 4: .*Write 50 or 50_000"),
        ("1000000", "1.5", "line 4: .*whole number"),
        ("1000000", "yes", "line 4: .*not a number"),
        ("0.0001", ".nan", "line 9: .*finite"),
        ("0.0001", "", "line 9: .*empty value"),
        ("true", "maybe", "line 10: .*boolean"),
        ("true", "true\n  Double: false", "line 11: duplicate key double, first set on line 10"),
        ("double", "dubble", "line 10: .*Did you mean 'double'"),
        ("  double", "double", "line 11: .*not valid YAML"),
        ("backend: fused", "gamma: 0.9", "line 5: .*under algo_kwargs"),
        ("double: true", "temperature: 2", "line 10: .*ignored"),
        ("  double", "\tdouble", "line 10: .*tab"),
        ("fused", "!!python/object/apply:os.getcwd []", "line 5: the tag .* not allowed"),
        ("backend: fused", "---\nseed: 1", "line 6: a second document"),
        ("false", "[" * 5000, "line 7: .*nested more than 16"),
        ("false", "&loop [*loop]", "line 7: .*nested more than 16"),
        ("# café", "#" * 200_000, "larger than 128 kB"),
        (CLEAN, f"```yaml\n{CLEAN}```", "line 1: .*Markdown"),
        (CLEAN, "", "is empty"),
        (CLEAN, "- algo", "key: value"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_unclear_gets_its_line_and_cause(old, new, message):
    with pytest.raises(ConfigError, match=message):
        resolved(CLEAN.replace(old, new))


def test_aliases_cannot_multiply_without_end():
    levels = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12)]
    with pytest.raises(ConfigError, match="10,000 values"):
        resolved("\n".join(["a0: &a0 [x]", *levels]))


PIECES = [
    *"[]{}:,&*!|>'\"#%@-?\t\n\0 \\",
    "<<: ",
    "null",
    "1e999",
    "0x",
    "!!int ",
    "!!bool ",
    "&a ",
    "*a",
]
PIECES += [
    "9" * 5000,
    "wrappers: ",
    "2001-13-45",
    "%YAML 9.9\n---\n",
    '"\\Uffffffff"',
    "\x85",
    "? ",
]


@settings(max_examples=600)
@given(
    st.lists(
        st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 12), st.sampled_from(PIECES)),
        max_size=3,
    )
)
def test_a_mutated_config_is_read_or_refused(edits):
    text = CLEAN
    for start, length, piece in edits:
        text = text[:start] + piece + text[start + length :]
    try:
        config = resolved(text)
    except InputError:
        return
    assert resolved(to_yaml(config)) == config


TEXT = st.text(max_size=6) | st.sampled_from(
    ["yes", "No", "1,5", "1e3", "1.000", "null", "<<", "="]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(TEXT, VALUES, max_size=3))
def test_what_is_written_is_read_back(env_kwargs):
    PATH.write_text(to_yaml({"env_kwargs": env_kwargs}), encoding="utf-8")
    assert read_config(PATH).values == {"env_kwargs": env_kwargs}
