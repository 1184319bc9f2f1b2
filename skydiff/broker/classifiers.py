"""Classifiers: the shipped real/bogus forest, and any ONNX model of cutouts and fields."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from skydiff.alerts.cutouts import SIZE
from skydiff.broker import SURVEYS
from skydiff.broker.alert import Alert
from skydiff.broker.settings import REAL_BOGUS, BrokerSettings, ClassifierSettings
from skydiff.errors import InputError
from skydiff.site import Site

ROOTS = ("candidate", "properties", "cross_matches", "classifications", "extra")
TYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}


class Classifier(Protocol):
    surveys: Collection[str]
    cutout_shape: tuple[int, int] | None

    def score(self, alerts: Sequence[Alert], cutouts: np.ndarray | None) -> np.ndarray:
        """One number for each alert. `cutouts` is (alerts, 3, rows, columns), with NaN where there is no pixel."""


class RealBogus:
    surveys: Collection[str] = SURVEYS
    cutout_shape: tuple[int, int] | None = (SIZE, SIZE)

    def __init__(self) -> None:
        from skydiff.realbogus import load_model

        self._model = load_model()

    def score(self, alerts: Sequence[Alert], cutouts: np.ndarray | None) -> np.ndarray:
        assert cutouts is not None
        return self._model.score(cutouts)


def field_value(alert: Alert, path: Sequence[str]) -> float | None:
    """The number at a path such as `cross_matches.gaia.0.parallax`. One that starts nowhere else is the candidate's."""
    value: Any = alert.candidate
    if path[0] in ROOTS:
        value, path = getattr(alert, path[0]), path[1:]
    for key in path:
        if isinstance(value, list):
            value = value[int(key)] if key.isdecimal() and int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, str):
        return {"t": 1.0, "1": 1.0, "f": 0.0, "0": 0.0}.get(value)
    return value if isinstance(value, float | int) and value == value else None


class OnnxClassifier:
    """An input of four axes gets the cutouts, channels first or last. Any other gets the fields."""

    def __init__(self, path: Path, settings: ClassifierSettings) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1  # there is a worker for each core
        options.log_severity_level = 4
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no base class
            raise InputError(f"{path}: not a usable ONNX model: {' '.join(str(error).split())}") from error
        self._settings = settings
        self._paths = [field.split(".") for field in settings.fields]
        self._inputs = self._session.get_inputs()
        self._one_at_a_time = any(each.shape[:1] == [1] for each in self._inputs)
        self.surveys: Collection[str] = settings.surveys
        self.cutout_shape: tuple[int, int] | None = None
        for each in self._inputs:
            self._check_input(path, each)
        outputs = [each.name for each in self._session.get_outputs()]
        self._output = settings.output or outputs[-1]  # scikit-learn's classifiers give the label first
        if self._output not in outputs:
            raise InputError(f"{path}: no output '{self._output}'; it has {', '.join(outputs)}")

    def _check_input(self, path: Path, each: Any) -> None:
        where = f"{path}: input '{each.name}', of shape {each.shape},"
        if each.type not in TYPES:
            raise InputError(f"{where} takes {each.type}, not floats")
        if len(each.shape) == 4:
            if 3 not in (each.shape[1], each.shape[3]):
                raise InputError(f"{where} has no axis for the three cutouts")
            rows, columns = each.shape[2:] if each.shape[1] == 3 else each.shape[1:3]
            self.cutout_shape = (rows if isinstance(rows, int) else SIZE, columns if isinstance(columns, int) else SIZE)
        elif not self._paths:
            raise InputError(f"{where} needs `fields` in the classifier's settings")
        elif all(isinstance(n, int) for n in each.shape[1:]) and np.prod(each.shape[1:]) != len(self._paths):
            raise InputError(f"{where} does not fit the {len(self._paths)} fields in the classifier's settings")

    def _images(self, cutouts: np.ndarray, shape: list[Any]) -> np.ndarray:
        images = np.where(np.isfinite(cutouts), cutouts, np.float32(0))
        if self._settings.normalise == "l2":
            norms = np.sqrt(np.einsum("ncij,ncij->nc", images, images, dtype=np.float64))
            images /= np.where(norms > 0, norms, 1)[:, :, None, None]
        return images if shape[1] == 3 else images.transpose(0, 2, 3, 1)

    def _fields(self, alerts: Sequence[Alert], shape: list[Any]) -> np.ndarray:
        values = np.array([[field_value(alert, path) for path in self._paths] for alert in alerts], float)
        values[np.isnan(values)] = self._settings.missing
        return values.reshape(len(alerts), *(n if isinstance(n, int) else -1 for n in shape[1:]))

    def score(self, alerts: Sequence[Alert], cutouts: np.ndarray | None) -> np.ndarray:
        feed = {}
        for each in self._inputs:
            wants_images = cutouts is not None and len(each.shape) == 4
            values = self._images(cutouts, each.shape) if wants_images else self._fields(alerts, each.shape)  # type: ignore[arg-type]
            with np.errstate(over="ignore"):
                feed[each.name] = np.ascontiguousarray(values, TYPES[each.type])
        if self._one_at_a_time:
            return np.concatenate(
                [self._run({k: v[i : i + 1] for k, v in feed.items()}, 1) for i in range(len(alerts))]
            )
        return self._run(feed, len(alerts))

    def _run(self, feed: dict[str, np.ndarray], count: int) -> np.ndarray:
        (output,) = self._session.run([self._output], feed)
        if isinstance(output, list):  # a probability for each class
            output = [list(classes.values()) for classes in output]
        return np.asarray(output, float).reshape(count, -1)[:, self._settings.column]


def load_classifiers(site: Site, settings: BrokerSettings) -> dict[str, Classifier]:
    """The site's classifiers, in the order in which they run: one may read the scores of those before it."""
    classifiers: dict[str, Classifier] = {}
    if settings.real_bogus and REAL_BOGUS not in settings.classifiers:
        classifiers[REAL_BOGUS] = RealBogus()
    for name, model in settings.classifiers.items():
        classifiers[name] = OnnxClassifier(site.root / model.model, model)
    return classifiers
