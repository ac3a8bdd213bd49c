"""Validation and encoding of states, actions and allowed actions."""

import numpy as np
import pytest

import rhostream
from rhostream import Refusal
from rhostream.protocol.arrays import make_batch
from rhostream.protocol.transitions import make_transition
from rhostream.spaces.spaces import Spaces
from rhostream_agents.transitions import Transitions


def make_spaces(actions=("keep", "replace"), **state):
    return Spaces({"state": state, "actions": actions})


def encode_row(spaces, state):
    """Return the table row of `state`, and assert that scalar and batch encoding agree."""
    features = spaces.problem.features
    raw = spaces.encode_state(state)
    assert features.active(raw) == features.encode(np.array([raw]))[0].tolist()
    return features.active(raw)[0]


BUS_SPACES = make_spaces(
    miles={"min": 0, "max": 400_000, "bins": 16},
    season=["winter", "summer"],
    spares={"min": 1, "max": 3},
)


@pytest.mark.parametrize(
    "state",
    [
        {"miles": 50_000, "season": "summer", "spares": 3, "driver": "ignored"},
        [74_999.9, "summer", 3.0],
        ("60000", 1, "3"),
        np.array([50_000, 1, 3]),
        {"spares": np.int8(3), "season": np.str_("summer"), "miles": np.array([5e4], "f4")},
    ],
)
def test_equivalent_state_forms_encode_to_one_row(state):
    assert encode_row(BUS_SPACES, state) == (2 * 2 + 1) * 3 + 2
    assert BUS_SPACES.get_row_labels(17) == {
        "miles": "[50000, 75000)",
        "season": "summer",
        "spares": 3,
    }


def test_bins_include_their_low_edge_and_count_readings_outside():
    tenths = make_spaces(x={"min": 0.1, "max": 1.1, "bins": 10})
    edges = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]
    assert [encode_row(tenths, x) for x in edges] == list(range(10))
    assert tenths.count_out_of_range(np.array([edges]).T).total() == 0
    assert [encode_row(tenths, x) for x in (-5, 1.1, 1e300)] == [0, 9, 9]
    assert tenths.count_out_of_range(np.array([[-5], [1.1], [1e300]])) == {"x": 2}


def test_a_period_wraps_around():
    hours = make_spaces(hour={"period": 24, "bins": 4})
    assert [encode_row(hours, x) for x in (0, 6, 23.9, 24, 49, -1, -1e-20)] == [0, 1, 3, 0, 0, 3, 3]
    assert hours.count_out_of_range(np.array([[30.0]])).total() == 0
    tiles = make_spaces(hour={"period": 24, "tiles": 4}).problem.features
    before, after, noon = (set(tiles.active((x,))) for x in (23.9, 24.1, 12))
    assert len(before & after) == 7
    assert not before & noon


@pytest.mark.parametrize(
    ("declared", "invalid_value", "message"),
    [
        ("reading", "warm", "not a finite"),
        ("reading", 1e31, "outside"),
        ("count", 1.5, "not a whole"),
    ],
)
def test_unbounded_fields_reject_invalid_values(declared, invalid_value, message):
    with pytest.raises(Refusal, match=message):
        make_spaces(x=declared).encode_state(invalid_value)


@pytest.mark.parametrize("algorithm", ["model-based", "r-learning"])
@pytest.mark.parametrize(("declared", "low", "step"), [("reading", 1013, 0.001), ("count", -40, 1)])
def test_an_unbounded_field_is_discretized_over_its_observed_range(algorithm, declared, low, step):
    rng = np.random.default_rng(0)
    trajectory = rng.integers(100, size=5001)
    actions = rng.integers(2, size=5000)
    rewards = 1.0 * (actions == (trajectory[:-1] >= 50))
    trajectory = low + trajectory * step
    agent = rhostream.make_agent(algorithm, state={"x": declared}, actions=2)
    agent.observe_many(trajectory[:-1], actions, rewards, trajectory[1:])
    assert [agent.greedy(low + n * step) for n in (-500, 10, 35, 65, 90, 500)] == [0] * 3 + [1] * 3


def test_numeric_labels_are_never_indices():
    prices = make_spaces(price=[1, 2, 4, 8])
    assert [encode_row(prices, x) for x in (1, 2.0, "8", "4.0")] == [0, 1, 3, 2]
    for invalid_value in (0, 3, True):
        with pytest.raises(Refusal, match="is not one of"):
            prices.encode_state(invalid_value)


def test_boolean_labels():
    door = make_spaces(open=[False, True])
    values = [False, True, "true", "FALSE", np.True_, 1]
    assert [encode_row(door, value) for value in values] == [0, 1, 1, 0, 1, 1]


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        (["c", "a"], (0, 2)),
        ([1], (1,)),
        (np.array([0, 2]), (0, 2)),
        (np.array([0, 1, 1], np.int8), (1, 2)),
        ([True, False, False], (0,)),
        (["a", "b", "c"], None),
    ],
)
def test_allowed_actions_and_masks(allowed, expected):
    assert make_spaces(["a", "b", "c"], x=1).encode_allowed(allowed) == expected


def test_an_integer_mask_is_not_parsed_as_actions():
    with pytest.raises(Refusal, match="mask as booleans"):
        make_spaces(3, x=1).encode_allowed([1, 1, 0])


INTEGER_ACTIONS = 2
STRING_ACTIONS = ["off", "on"]
BOOLEAN_ACTIONS = [False, True]


@pytest.mark.parametrize(
    "actions", [INTEGER_ACTIONS, STRING_ACTIONS, BOOLEAN_ACTIONS, [1, 0], {"min": 1, "max": 2}]
)
@pytest.mark.parametrize(
    "mask_type", [list, tuple, "strings", "i8", "u1", "f8", "i1", "?", "booleans"]
)
@pytest.mark.parametrize("mask", [[1, 0], [0, 1]])
def test_a_two_action_mask_never_allows_the_forbidden_action(actions, mask_type, mask):
    if mask_type in (list, tuple):
        allowed = mask_type(mask)
    else:
        list_forms = {"strings": list(map(str, mask)), "booleans": list(map(bool, mask))}
        allowed = list_forms.get(mask_type) or np.array(mask, mask_type)
    spaces = make_spaces(actions, x=1)
    if mask_type in ("i1", "?") or (mask_type == "booleans" and actions is not BOOLEAN_ACTIONS):
        assert spaces.encode_allowed(allowed) == (mask.index(1),)
    elif mask_type in (list, tuple) and mask == [0, 1] and actions in (INTEGER_ACTIONS, [1, 0]):
        assert spaces.encode_allowed(allowed) is None
    else:
        with pytest.raises(Refusal, match=r"could be a mask.*(as booleans|just the open ones)"):
            spaces.encode_allowed(allowed)
        with pytest.raises(Refusal, match="could be a mask"):
            make_batch(
                spaces, [0], [spaces.actions.get_label(0)], [0], [0], {"next_allowed": [allowed]}
            )


def test_the_forms_that_a_refusal_suggests_are_accepted():
    spaces = make_spaces(BOOLEAN_ACTIONS, x=1)
    assert [spaces.encode_allowed(allowed) for allowed in ([False], [True], {True, False})] == [
        (0,),
        (1,),
        None,
    ]
    assert [make_spaces(1, x=1).encode_allowed(allowed) for allowed in ([0], [True], range(1))] == [
        None
    ] * 3


@pytest.mark.parametrize("form", ["rows", "columns", "lists"])
def test_arrays_produce_the_same_transitions_as_scalars(form):
    rng = np.random.default_rng(0)
    edges = rng.integers(-1, 18, 60) * 25_000.0
    states = np.column_stack([edges, rng.integers(2, size=60), rng.integers(1, 4, 60)])
    actions = rng.choice(["keep", "replace"], 60)
    rewards = rng.normal(size=60)
    optional = {
        "terminated": rng.random(60) < 0.2,
        "duration": rng.uniform(1, 2, 60),
        "next_allowed": np.array([[1, 0], [1, 1], [0, 1]] * 20, np.int8),
    }
    optional["next_allowed"][optional["terminated"]] = 0
    state_input = {
        "rows": states,
        "columns": dict(zip(BUS_SPACES.fields, states.T, strict=True)),
        "lists": states.tolist(),
    }[form]
    expected_rows = [
        make_transition(
            BUS_SPACES, s, a, r, s, {key: column[n] for key, column in optional.items()}
        )
        for n, (s, a, r) in enumerate(zip(states, actions, rewards, strict=True))
    ]
    batch = make_batch(BUS_SPACES, state_input, actions, rewards, state_input, optional)
    np.testing.assert_equal(
        batch.get_columns(), Transitions.from_rows(expected_rows, 2).get_columns()
    )


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ((np.array([0, 5]), [0, 0], [1, 1], [0, 0]), "row 1: state.x: 5 is not a whole number"),
        ((np.array([0, 0.5]), [0, 0], [1, 1], [0, 0]), "row 1: state.x: 0.5 is not"),
        (([0, 0], np.array([0, -1]), [1, 1], [0, 0]), "row 1: action: -1"),
        (([0, 0], [0, 0], np.array([1, np.nan]), [0, 0]), "row 1: reward: nan is not a finite"),
        (([0, 0], [0, 0], [1, True], [0, 0]), "row 1: reward: true is not"),
        (([0, 0], [0], [1, 1], [0, 0]), "action: has 1 rows, reward has 2"),
        ((0, 0, 1, 0), "state: must be a list or array"),
    ],
)
def test_an_invalid_array_error_names_the_row(columns, message):
    with pytest.raises(Refusal, match=message):
        make_batch(make_spaces(x=3), *columns, {})


@pytest.mark.parametrize("bins", [1, 7, 65, 300])
def test_batch_and_scalar_encoding_produce_the_same_bins(bins):
    problem = make_spaces(x={"min": -1, "max": 2, "bins": bins}, hour={"period": 24}).problem
    states = np.random.default_rng(0).normal(0, [2, 30], (3000, 2))
    states[: bins + 1, 0] = problem.fields[0].edges
    expected_rows = [problem.features.active(state) for state in states.tolist()]
    assert problem.features.encode(states).tolist() == expected_rows


@pytest.mark.parametrize("value", [0.1 * 3, np.float32(0.3), "0.30000000000000004"])
def test_a_numeric_label_matches_within_rounding_error(value):
    labels = [0, 0.1, 0.2, 0.3]
    agent = rhostream.make_agent(state={"x": labels}, actions=labels)
    assert agent.act(value, allowed=[value, 0.1], baseline=value) == 0.3
    agent.observe(value, value, 1, 0.1 * 3 - 0.3)
    agent.observe_many(*[np.array([value])] * 2, [1], np.array([value]))
    assert agent.greedy(0.3) == 0.3


@pytest.mark.parametrize(
    ("actions", "formula", "expected"),
    [([0, 0.1, 0.2, 0.3], "0.1 * x", 0.3), (5, "x * 0.1 * 10", 3)],
)
def test_a_baseline_formula_matches_within_rounding_error(actions, formula, expected):
    agent = rhostream.make_agent(state={"x": 5}, actions=actions, baseline=formula)
    assert agent.act(3) == expected


@pytest.mark.parametrize(
    ("labels", "value"),
    [
        ([0, 0.1], 0.1001),
        ([0, 10**6], 0.001),
        ([10**9, 2 * 10**9], 10**9 + 1),
        ([10**9, 2 * 10**9], 10**9 + 0.5),
        ([16_777_217, 5], np.float32(16_777_217)),
        ([2**60 + 1, 2**60 + 2], float(2**60)),
        ([0.3, 0.30000002], 0.30000001),
        ([False, True], 1.00000001),
        (["off", "on"], 1.00000001),
    ],
)
def test_rounding_never_matches_a_different_value(labels, value):
    with pytest.raises(rhostream.Refusal, match="is not one of"):
        rhostream.make_agent(states=1, actions=labels).spaces.encode_action(value)


def test_tile_coordinates_decode_to_readings_in_the_same_tiles():
    features = make_spaces(x={"min": 2.1, "max": 10.1, "tiles": 10}).problem.features
    states = np.linspace(2.1, 10.1, 641)[:, None]
    decoded = features.decode_coordinates(features.compute_coordinates(states))
    np.testing.assert_array_equal(features.encode(decoded), features.encode(states))
