"""What each path serves. Models, patients and slides go by number, never by name or file."""

import json
import re
from collections.abc import Callable, Mapping, Sequence, Sized
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from slidesurv.errors import InputError
from slidesurv.report.wording import clock, competing_deaths, endpoint_name
from slidesurv.viewer.maps import Maps, prediction
from slidesurv.viewer.scenes import Scene, Scenes
from slidesurv.viewer.server import NotFoundError, Reply
from slidesurv.viewer.study import ViewedStudy

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_NUMBER = re.compile(r"(?<=/)[0-9]{1,9}(?=/|$)")


class StudySite:
    def __init__(self, study: ViewedStudy, elsewhere: Mapping[str, Sequence[Path]]) -> None:
        self._study, self._scenes, self._maps = study, Scenes(study, elsewhere), Maps(study)
        leaflet = resources.files("xstatic.pkg.leaflet") / "data"
        own = (resources.files("slidesurv.viewer") / "page").iterdir()
        self._page = {
            file.name.removesuffix("index.html"): Reply(file.read_bytes(), f"{kind}; charset=utf-8")
            for file in (leaflet / "leaflet.js", leaflet / "leaflet.css", *own)
            if (kind := _TYPES.get(Path(file.name).suffix))
        }
        self._routes: dict[str, Callable[..., Reply]] = {
            "study": self._overview,
            "slides/#": lambda slide: _json(self._scene(slide).describe()),
            "slides/#/tiles/#/#/#": lambda slide, *at: _jpeg(self._scene(slide).image().tile(*at)),
            "slides/#/patches": lambda slide: _floats(self._scene(slide).places()[0]),
            "slides/#/patches/#": self._thumbnail,
            "models/#": self._risks,
            "models/#/patients/#": self._prediction,
            "models/#/patients/#/maps": self._summary,
            "models/#/patients/#/slides/#/measures/#/heads/#": self._layer,
            "models/#/patients/#/slides/#/patches/#": self._patch,
        }

    def __call__(self, path: str) -> Reply:
        if path in self._page:
            return self._page[path]
        if "#" in path or not (route := self._routes.get(_NUMBER.sub("#", path))):
            raise NotFoundError
        return route(*map(int, _NUMBER.findall(path)))

    def close(self) -> None:
        self._scenes.close()

    def _overview(self) -> Reply:
        study, cohort = self._study, self._study.cohort
        shown = clock(cohort)
        columns = cohort.patient_ids, cohort.time * shown.scale, cohort.event.tolist()
        return _json(
            {
                "name": study.folder.resolve().name,
                "endpoint": endpoint_name(cohort.endpoint),
                "eventWord": "died" if cohort.endpoint in ("os", "dss") else "event",
                "caution": competing_deaths(cohort.endpoint),
                "unit": shown.unit,
                "models": [model.label for model in study.models],
                "slides": [slide.slide_id for slide in study.slides],
                "patients": [
                    {"id": patient_id, "time": time, "event": event, "slides": slides}
                    for patient_id, time, event, slides in zip(
                        *columns, study.slides_of, strict=True
                    )
                ],
            }
        )

    def _scene(self, slide: int) -> Scene:
        return self._scenes[_among(slide, self._study.slides)]

    def _thumbnail(self, slide: int, patch: int) -> Reply:
        scene = self._scene(slide)
        corners, size = scene.places()
        return _jpeg(scene.image().thumbnail(tuple(corners[_among(patch, corners)]), size))

    def _risks(self, model: int) -> Reply:
        rows = self._study.models[_among(model, self._study.models)].predictions
        return _json({"risk": rows["risk"].tolist(), "group": rows["risk_group"].tolist()})

    def _pair(self, model: int, patient: int) -> tuple[int, int]:
        return _among(model, self._study.models), _among(patient, self._study.slides_of)

    def _prediction(self, model: int, patient: int) -> Reply:
        return _json(prediction(self._study, *self._pair(model, patient)))

    def _summary(self, model: int, patient: int) -> Reply:
        try:
            return _json(self._maps.of(*self._pair(model, patient)).summary)
        except InputError as error:
            return _json({"problem": str(error)})

    def _values(self, model: int, patient: int, slide: int) -> NDArray[np.float32]:
        values = self._maps.of(*self._pair(model, patient)).values.get(slide)
        if values is None:
            raise NotFoundError
        return values

    def _layer(self, model: int, patient: int, slide: int, measure: int, head: int) -> Reply:
        measures = self._values(model, patient, slide)
        heads = measures[_among(measure, measures)]
        return _floats(heads[_among(head, heads)])

    def _patch(self, model: int, patient: int, slide: int, patch: int) -> Reply:
        values = self._values(model, patient, slide)
        return _json(values[..., _among(patch, values[0, 0])].tolist())


def _among(number: int, things: Sized) -> int:
    if number >= len(things):
        raise NotFoundError
    return number


def _json(content: Any) -> Reply:
    return Reply(json.dumps(content, allow_nan=False).encode(), "application/json")


def _jpeg(content: bytes) -> Reply:
    return Reply(content, "image/jpeg")


def _floats(values: ArrayLike) -> Reply:
    return Reply(np.asarray(values, "<f4").tobytes(), "application/octet-stream")
