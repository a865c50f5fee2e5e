import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special
from sklearn import metrics as sk

import jaxflow as jf
from jaxflow.train.scoring import sums

M = jf.metrics
N = 300
rng = np.random.default_rng(0)
LABELS = rng.integers(0, 4, N)  # class 4 never occurs
SCORES = (rng.normal(size=(N, 5)) + 1.5 * np.eye(5)[LABELS] - [0, 0, 0, 0, 50]).astype("f4")
CHOSEN = SCORES.argmax(1)
YES = rng.integers(0, 2, N)
LOGIT = (rng.normal(size=N) + YES - 0.5).astype("f4")
TAGS = rng.integers(0, 2, (N, 5))
VALUES = (rng.normal(size=(N, 3)) * [1, 5, 20] + [0, 3, -40]).astype("f4")
FITTED = (VALUES + rng.normal(size=(N, 3))).astype("f4")
WEIGHT = rng.uniform(0.1, 2, N).astype("f4")
VOID = np.where(rng.random(N) < 0.2, 255, LABELS).astype(np.uint8)
CHANCES = special.softmax(SCORES.astype(float), 1)


def measure(metric, outputs, targets, weight=None):
    return metric.result(jax.jit(metric.update)(metric.init(), outputs, targets, weight))


def oracle(function, *arguments, **options):
    return lambda weight: function(*arguments, sample_weight=weight, **options)


def per_class(kind, function, average):
    options = {"average": average, "zero_division": 0, "labels": None if average else range(5)}
    return kind(num_classes=5, average=average), SCORES, LABELS, oracle(function, LABELS, CHOSEN, **options)


def jaccard(targets, ignore=None, **options):
    rows = targets != ignore
    return lambda weight: sk.jaccard_score(targets[rows], CHOSEN[rows], sample_weight=weight[rows], **options)


def perplexity(*arguments, **options):
    return lambda weight: np.exp(sk.log_loss(*arguments, sample_weight=weight, **options))


CASES = [
    (M.Accuracy(), SCORES, LABELS, oracle(sk.accuracy_score, LABELS, CHOSEN)),
    (M.Accuracy(), SCORES, np.eye(5)[LABELS], oracle(sk.accuracy_score, LABELS, CHOSEN)),
    (M.Accuracy(), LOGIT[:, None], YES, oracle(sk.accuracy_score, YES, LOGIT > 0)),
    (M.Accuracy(threshold=0.5), LOGIT, YES[:, None], oracle(sk.accuracy_score, YES, LOGIT > 0.5)),
    (M.ErrorRate(), SCORES, LABELS[:, None], oracle(sk.zero_one_loss, LABELS, CHOSEN)),
    (M.ErrorRate(threshold=0.0), SCORES, TAGS, oracle(sk.hamming_loss, TAGS, SCORES > 0)),
    (M.TopKAccuracy(2), SCORES, LABELS, oracle(sk.top_k_accuracy_score, LABELS, SCORES, labels=range(5))),
    (M.ConfusionMatrix(5), SCORES, LABELS, oracle(sk.confusion_matrix, LABELS, CHOSEN, labels=range(5))),
    (M.Precision(), LOGIT, YES, oracle(sk.precision_score, YES, LOGIT > 0)),
    (M.Recall(), np.stack([0 * LOGIT, LOGIT], 1), YES, oracle(sk.recall_score, YES, LOGIT > 0)),
    (M.F1Score(), LOGIT[:, None], YES, oracle(sk.f1_score, YES, LOGIT > 0)),
    per_class(M.Precision, sk.precision_score, "weighted"),
    per_class(M.Recall, sk.recall_score, None),
    per_class(M.F1Score, sk.f1_score, "macro"),
    per_class(M.F1Score, sk.f1_score, "micro"),
    (M.MeanIoU(5), SCORES, LABELS, jaccard(LABELS, average="macro")),
    (M.MeanIoU(5, 255), SCORES, VOID, jaccard(VOID, 255, average="macro")),
    (M.MeanIoU(5, 0), SCORES, np.eye(5)[LABELS], jaccard(LABELS, 0, labels=[1, 2, 3], average="macro")),
    (M.MeanIoU(5, 1, average="micro"), SCORES, LABELS, jaccard(LABELS, 1, labels=[0, 2, 3], average="micro")),
    (M.MeanIoU(2), LOGIT[:, None], YES, oracle(sk.jaccard_score, YES, LOGIT > 0, average="macro")),
    (M.Perplexity(), SCORES, LABELS, perplexity(LABELS, CHANCES, labels=range(5))),
    (M.Perplexity(from_logits=False), CHANCES, LABELS, perplexity(LABELS, CHANCES, labels=range(5))),
    (M.Perplexity(), LOGIT, YES, perplexity(YES, special.expit(LOGIT.astype(float)))),
    (M.AUC(), LOGIT.round(1), YES, oracle(sk.roc_auc_score, YES, LOGIT.round(1))),
    (M.MeanAbsoluteError(), FITTED, VALUES, oracle(sk.mean_absolute_error, VALUES, FITTED)),
    (M.RootMeanSquaredError(), LOGIT[:, None], YES, oracle(sk.root_mean_squared_error, YES, LOGIT)),
    (M.R2Score(), LOGIT[:, None], YES, oracle(sk.r2_score, YES, LOGIT)),
    (M.R2Score(num_outputs=3), FITTED, VALUES, oracle(sk.r2_score, VALUES, FITTED)),
    (M.Mean(optax.squared_error), FITTED, VALUES, oracle(sk.mean_squared_error, VALUES, FITTED)),
]


@pytest.mark.parametrize(
    ("metric", "outputs", "targets", "expected"), CASES, ids=[type(c[0]).__name__ for c in CASES]
)
def test_equals_scikit_learn_however_the_examples_arrive(metric, outputs, targets, expected):
    update = jax.jit(metric.update)

    def seen(state, rows, weight):
        return update(state, outputs[rows], targets[rows], weight[rows])

    for weight in (np.ones(N, "f4"), WEIGHT):
        first = seen(seen(metric.init(), slice(100), weight), slice(100, 200), weight)
        garbage = np.full_like(outputs[:100], np.nan), np.full_like(targets[:100], 99), np.zeros(100, "f4")
        second = seen(update(metric.init(), *garbage), slice(200, N), weight)
        state = jax.jit(metric.merge)(first, update(second, *garbage))
        np.testing.assert_allclose(metric.result(state), expected(weight), rtol=2e-6)
    np.testing.assert_allclose(jax.jit(metric.result)(state), expected(WEIGHT), rtol=1e-5)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, metric.init())
    spoiled = update(state, garbage[0], targets[:100], WEIGHT[:100])
    assert np.isnan(metric.result(spoiled)).all()
    assert isinstance(metric, M.ConfusionMatrix) or np.isnan(metric.result(metric.init())).all()


def test_metrics_are_equal_by_value():
    assert {M.TopKAccuracy(3), M.TopKAccuracy(k=3), M.TopKAccuracy()} == {
        M.TopKAccuracy(3),
        M.TopKAccuracy(5),
    }
    assert M.Precision() != M.Recall()


def test_mean_is_over_examples_not_batches():
    metric = M.Mean(lambda outputs, _: outputs)
    state = metric.update(metric.update(metric.init(), jnp.zeros(4), None), jnp.array([10.0]), None)
    assert metric.result(state) == 2.0


def test_counts_stay_exact_past_float32():
    metric, steps = M.ConfusionMatrix(2), 100_000
    logits, labels = jnp.ones(1001), jnp.arange(1001) % 2
    once = jax.jit(metric.update)(metric.init(), logits, labels)
    state = jax.lax.fori_loop(0, steps, lambda _, s: metric.merge(s, once), metric.init())
    state = jax.jit(metric.update)(state, logits, labels)
    assert metric.result(state).tolist() == [[0, 501 * (steps + 1)], [0, 500 * (steps + 1)]]


def test_iou_of_images_stays_exact_past_float32():
    metric, steps = M.MeanIoU(5, ignore=0, average=None), 2**20 + 1
    once = jax.jit(metric.update)(metric.init(), SCORES.reshape(3, 10, 10, 5), LABELS.reshape(3, 10, 10))
    state = jax.lax.fori_loop(0, steps, lambda _, s: metric.merge(s, once), metric.init())
    state = jax.jit(metric.update)(state, SCORES[:50], LABELS[:50])
    expected = jaccard(LABELS, 0, labels=range(1, 5), average=None, zero_division=0)(
        steps + (np.arange(N) < 50)
    )
    np.testing.assert_allclose(metric.result(state), [np.nan, *expected], rtol=1e-14)


def test_perplexity_of_narrow_floats_and_of_impossible_tokens():
    narrow = jnp.asarray(SCORES, jnp.bfloat16).at[:, 4].set(-np.inf)
    expected = perplexity(LABELS, special.softmax(np.asarray(narrow, float), 1), labels=range(5))(None)
    assert measure(M.Perplexity(), narrow, LABELS) == pytest.approx(expected, rel=1e-6)
    assert measure(M.Perplexity(), narrow, np.full(N, 4)) == np.inf
    assert measure(M.Perplexity(), np.array([[0, 1e4]]), np.array([0])) == np.inf


def test_sums_keep_small_amounts_and_infinities():
    total = jax.lax.fori_loop(0, 1001, lambda _, t: sums.add(t, 1.0), sums.add(sums.zeros(), 2.0**40))
    assert sums.value(total) == 2**40 + 1001
    assert sums.value(sums.add(sums.add(total, jnp.inf), 1.0)) == np.inf


@pytest.mark.slow
def test_one_huge_batch_is_counted_exactly():
    n = 2**24 + 3
    assert measure(M.ConfusionMatrix(2), jnp.ones(n), jnp.ones(n, jnp.int8))[1, 1] == n


def test_token_weights_and_padded_targets():
    scores, labels = SCORES.reshape(30, 10, 5), LABELS.reshape(30, 10)
    padded = jf.Padded(labels, np.arange(30) % 11)
    hits = CHOSEN.reshape(30, 10) == labels
    assert measure(M.Accuracy(), scores, labels, padded.mask) == hits[padded.mask].mean()
    expected = np.average(hits, weights=padded.mask * WEIGHT[:30, None])
    assert measure(M.Accuracy(), scores, padded, WEIGHT[:30]) == pytest.approx(expected)


def test_one_of_several_outputs():
    outputs, targets = {"kind": SCORES, "size": LOGIT}, {"kind": LABELS, "size": YES}
    assert measure(M.Accuracy(output="kind"), outputs, targets) == sk.accuracy_score(LABELS, CHOSEN)
    assert measure(M.Accuracy(output=1), (SCORES, LOGIT), YES) == sk.accuracy_score(YES, LOGIT > 0)
    with pytest.raises(jf.UsageError, match="output="):
        measure(M.Accuracy(), outputs, targets)
    with pytest.raises(jf.UsageError, match="no 'colour'"):
        measure(M.Accuracy(output="colour"), outputs, targets)


def test_ties_go_to_the_lower_class():
    assert measure(M.TopKAccuracy(2), np.zeros((4, 4)), np.arange(4), np.array([1, 2, 4, 8])) == 3 / 15


def test_r2_with_a_large_offset_or_a_constant():
    targets = (1e6 + np.sort(LOGIT)).astype("f4")
    outputs, metric = targets + YES.astype("f4") / 2, M.R2Score()
    state, update = metric.init(), jax.jit(metric.update)
    for rows in np.arange(N).reshape(-1, 3):
        state = update(state, outputs[rows], targets[rows])
    assert metric.result(state) == pytest.approx(
        sk.r2_score(targets.astype(float), outputs.astype(float)), rel=1e-5
    )
    tenth = np.full(7, 0.1)
    assert (measure(metric, tenth, tenth), measure(metric, 2 * tenth, tenth)) == (1, 0)


@pytest.mark.parametrize(("scale", "most"), [(1e-3, 0.2), (1, 1e-3), (30, 5e-3)])
def test_auc_is_within_its_bound(scale, most):
    metric = M.AUC()
    state = jax.jit(metric.update)(metric.init(), LOGIT * scale, YES)
    assert abs(metric.result(state) - sk.roc_auc_score(YES, LOGIT)) <= metric.error_bound(state) < most


def test_auc_of_probabilities_and_of_two_scores():
    expected = pytest.approx(sk.roc_auc_score(YES, LOGIT), abs=1e-3)
    assert measure(M.AUC(from_logits=False), 1e-2 / (1 + np.exp(-LOGIT)), YES) == pytest.approx(
        sk.roc_auc_score(YES, LOGIT), abs=5e-3
    )
    assert measure(M.AUC(), np.stack([SCORES[:, 0], SCORES[:, 0] + LOGIT], 1), YES) == expected
    assert np.isnan(measure(M.AUC(from_logits=False), LOGIT, YES))


@pytest.mark.parametrize(
    ("metric", "outputs", "targets", "message"),
    [
        (M.Accuracy(), np.zeros((2, 10)), np.array([3, 10]), "label 10,"),
        (M.TopKAccuracy(), np.zeros((2, 10)), np.array([-100, 1]), "label -100,"),
        (M.Accuracy(), np.zeros((2, 10)), np.array([0.5, 1]), "label 0.5,"),
        (M.Accuracy(), np.zeros((2, 10)), np.array([np.nan, 1]), "NaN"),
        (M.Perplexity(), np.zeros((2, 10)), np.array([-100, 1]), "label -100,"),
        (M.MeanIoU(3, ignore=255), np.zeros((2, 3)), np.array([255, 254]), "label 254,"),
        (M.MeanIoU(3), np.zeros((2, 4)), np.ones(2), r"MeanIoU\(num_classes=4\)"),
        (M.AUC(), np.zeros(2), np.array([0, 2]), "label 2,"),
        (M.Accuracy(), np.zeros((2, 3)), np.ones((2, 3)), "threshold=0.0"),
        (M.Accuracy(), np.zeros((2, 3)), np.ones(3), r"need targets of shape \(2,\)"),
        (M.F1Score(), np.zeros((2, 3)), np.ones(2), r"F1Score\(num_classes=3\)"),
        (M.AUC(), np.zeros((2, 3)), np.ones(2), "two classes"),
        (M.MeanAbsoluteError(), np.zeros((2, 2)), np.ones(2), "do not match"),
        (M.R2Score(), np.zeros((2, 3)), np.ones((2, 3)), "num_outputs=3"),
        (M.Mean(lambda a, b: (a - b).mean()), np.zeros(2), np.ones(2), "scalar"),
        (M.Mean(lambda a, b: a - b[None]), np.zeros((2, 1)), np.ones(2), "broadcast"),
    ],
)
def test_bad_input_is_named(metric, outputs, targets, message):
    with pytest.raises(jf.DataError, match=message):
        measure(metric, outputs, targets)


def test_weights_must_match_leading_axes():
    with pytest.raises(jf.DataError, match="leading axes"):
        measure(M.MeanAbsoluteError(), FITTED, VALUES, np.ones(3))
