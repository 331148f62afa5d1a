"""Pipelines of scikit-learn, XGBoost and LightGBM, converted to ONNX, against their own library's predictions."""

import lightgbm
import numpy as np
import onnxmltools
import pandas
import pytest
import skl2onnx
import xgboost
from onnxmltools.convert.common import data_types as boosting_types
from skl2onnx.common import data_types
from sklearn import datasets, ensemble, linear_model, preprocessing, svm
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction import DictVectorizer, text
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline

import tilework as tw
from tilework.compat import onnxruntime as drop_in

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore::FutureWarning")

X, CLASS = datasets.make_classification(600, 12, n_informative=8, n_classes=4, random_state=0)
X = X.astype(np.float32)
HOLES = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.float32(np.nan), X)
TARGETS = {
    "two": CLASS % 2,
    "four": 10 * CLASS,
    "names": np.array(["north", "east", "south", "west"])[CLASS],
    "real": np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 9,
    "reals": np.tanh(X[:, :3]),
}
TRAINED = 400  # the first rows. All are predicted.


def assert_predicts_alike(fitted, converted, x, feeds, tolerance=2e-5):
    session = drop_in.InferenceSession(converted.SerializeToString())
    first, *rest = session.run(None, feeds)
    if not is_classifier(fitted):
        expected = fitted.predict(x) if hasattr(fitted, "predict") else fitted.transform(x)
        np.testing.assert_allclose(first.reshape(expected.shape), expected, rtol=tolerance, atol=tolerance)
        return
    assert first.ravel().tolist() == fitted.predict(x).tolist()
    if hasattr(fitted, "predict_proba"):
        found = rest[0]
        if isinstance(found, list):
            found = [[row[label] for label in fitted.classes_.tolist()] for row in found]
        np.testing.assert_allclose(found, fitted.predict_proba(x), atol=tolerance)


def scaled(estimator):
    return make_pipeline(preprocessing.StandardScaler(), estimator)


SCIKIT_LEARN = {
    "scalers": (
        make_pipeline(
            preprocessing.RobustScaler(),
            preprocessing.MinMaxScaler(),
            preprocessing.MaxAbsScaler(),
            preprocessing.Normalizer(),
        ),
        "real",
    ),
    "binarizer": (preprocessing.Binarizer(threshold=0.5), "real"),
    "linear regression": (scaled(linear_model.LinearRegression()), "reals"),
    "logistic regression of two classes": (scaled(linear_model.LogisticRegression()), "two"),
    "logistic regression": (scaled(linear_model.LogisticRegression()), "names"),
    "linear svc": (svm.LinearSVC(), "four"),
    "svc of two classes": (scaled(svm.SVC(probability=True, random_state=0)), "two"),
    "svc with probabilities": (scaled(svm.SVC(probability=True, random_state=0)), "names"),
    "polynomial svc": (scaled(svm.SVC(kernel="poly")), "four"),
    "svr": (svm.SVR(), "real"),
    "mlp": (scaled(MLPClassifier(32, max_iter=40, random_state=0)), "names"),
    "mlp regressor": (MLPRegressor(hidden_layer_sizes=32, max_iter=40, random_state=0), "real"),
    "random forest of two classes": (ensemble.RandomForestClassifier(31, random_state=0), "two"),
    "random forest": (ensemble.RandomForestClassifier(30, min_samples_leaf=3, random_state=0), "names"),
    "random forest regressor": (ensemble.RandomForestRegressor(30, random_state=0), "reals"),
    "gradient boosting of two classes": (ensemble.GradientBoostingClassifier(n_estimators=30, random_state=0), "two"),
    "gradient boosting": (ensemble.GradientBoostingClassifier(n_estimators=20, random_state=0), "four"),
}


@pytest.mark.parametrize("name", SCIKIT_LEARN)
def test_scikit_learn(name):
    estimator, target = SCIKIT_LEARN[name]
    fitted = estimator.fit(X[:TRAINED], TARGETS[target][:TRAINED])
    assert_predicts_alike(fitted, skl2onnx.to_onnx(fitted, X[:1]), X, {"X": X})


@pytest.mark.parametrize("classes", [2, 3])
def test_a_random_forest_breaks_ties_as_scikit_learn_does(classes):
    fitted = ensemble.RandomForestClassifier(random_state=0).fit(X[:60], np.arange(60) % classes)
    best = np.sort(fitted.predict_proba(X), 1)
    assert (best[:, -1] == best[:, -2]).any()
    assert_predicts_alike(fitted, skl2onnx.to_onnx(fitted, X[:1]), X, {"X": X})


def test_lightgbm_in_float64():
    x = X.astype(np.float64) / 3
    fitted = lightgbm.LGBMRegressor(n_estimators=20, verbose=-1, n_jobs=1).fit(x, TARGETS["real"])
    converted = onnxmltools.convert_lightgbm(fitted, initial_types=[("X", boosting_types.DoubleTensorType([None, 12]))])
    assert_predicts_alike(fitted, converted, x, {"X": x})


def test_a_table_with_imputers_and_encoders():
    random = np.random.default_rng(1)
    table = pandas.DataFrame(
        {
            "age": HOLES[:, 0],
            "income": HOLES[:, 1],
            "city": np.array(["Oslo", "Lima", "Zürich", "Pune"], object)[(CLASS + (X[:, 2] > 1)) % 4],
            "plan": random.choice(["free", "paid"], len(X)).astype(object),
            "rooms": random.integers(1, 6, len(X)),
        }
    )
    columns = [
        ("numbers", make_pipeline(SimpleImputer(strategy="median"), preprocessing.StandardScaler()), ["age", "income"]),
        ("city", preprocessing.OneHotEncoder(handle_unknown="ignore"), ["city"]),
        ("plan", preprocessing.OrdinalEncoder(), ["plan"]),
        ("rooms", preprocessing.OneHotEncoder(), ["rooms"]),
    ]
    fitted = make_pipeline(ColumnTransformer(columns), linear_model.LogisticRegression()).fit(table, TARGETS["names"])
    table.loc[::7, "city"] = "Atlantis"
    feeds = {name: table[[name]].to_numpy() for name in table}
    kinds = {"f": data_types.FloatTensorType, "O": data_types.StringTensorType, "i": data_types.Int64TensorType}
    types = [(name, kinds[x.dtype.kind]([None, 1])) for name, x in feeds.items()]
    assert_predicts_alike(fitted, skl2onnx.convert_sklearn(fitted, initial_types=types), table, feeds)


def test_a_missing_number_is_an_unknown_category():
    x = np.float32([[0, 2], [1, 0], [2, 1], [np.nan, 0], [5, np.nan]])
    fitted = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(x[:3])
    assert_predicts_alike(fitted, skl2onnx.to_onnx(fitted, x[:1]), x, {"X": x})


@pytest.mark.parametrize("vectorizer", [text.CountVectorizer(), text.TfidfVectorizer(ngram_range=(1, 2))])
def test_text_features(vectorizer):
    random = np.random.default_rng(2)
    words = np.array(["Red", "green", "blue", "cat", "dog,", "runs", "sleeps.", "the", "very", "FAST", "slow", "42"])
    documents = np.array([" ".join(random.choice(words[each:], random.integers(12))) for each in CLASS], object)
    fitted = make_pipeline(vectorizer, linear_model.LogisticRegression()).fit(documents[:TRAINED], CLASS[:TRAINED])
    converted = skl2onnx.convert_sklearn(fitted, initial_types=[("X", data_types.StringTensorType([None, 1]))])
    assert_predicts_alike(fitted, converted, documents, {"X": documents[:, None]})


def test_dicts_as_features():
    records = [{f"f{at}": value for at, value in enumerate(row) if value > 0} for row in X.tolist()]
    fitted = make_pipeline(DictVectorizer(sparse=False), linear_model.Ridge()).fit(records, TARGETS["real"])
    kind = data_types.DictionaryType(data_types.StringTensorType([1]), data_types.FloatTensorType([]))
    model = tw.compile(skl2onnx.convert_sklearn(fitted, initial_types=[("X", kind)]))
    found = [model.run({"X": each})["variable"].item() for each in records]
    np.testing.assert_allclose(found, fitted.predict(records), atol=2e-5)


@pytest.mark.parametrize("target", ["two", "four", "real"])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosting_with_missing_values(library, target):
    options = {"n_estimators": 40, "n_jobs": 1}
    if library == "xgboost":
        estimator = (xgboost.XGBRegressor if target == "real" else xgboost.XGBClassifier)(**options)
    else:
        estimator = (lightgbm.LGBMRegressor if target == "real" else lightgbm.LGBMClassifier)(verbose=-1, **options)
    fitted = estimator.fit(HOLES[:TRAINED], (CLASS if target == "four" else TARGETS[target])[:TRAINED])
    types = [("X", boosting_types.FloatTensorType([None, 12]))]
    converted = getattr(onnxmltools, f"convert_{library}")(fitted, initial_types=types)
    assert_predicts_alike(fitted, converted, HOLES, {"X": HOLES})


def test_lightgbm_with_categories():
    x = np.column_stack([np.random.default_rng(3).integers(0, 14, len(X)), X[:, 0]]).astype(np.float32)
    estimator = lightgbm.LGBMRegressor(n_estimators=20, min_data_per_group=5, verbose=-1, n_jobs=1)
    fitted = estimator.fit(x, x[:, 0] % 3 + x[:, 1], categorical_feature=[0])
    converted = onnxmltools.convert_lightgbm(fitted, initial_types=[("X", boosting_types.FloatTensorType([None, 2]))])
    assert b"BRANCH_EQ" in converted.SerializeToString()
    assert_predicts_alike(fitted, converted, x, {"X": x})
