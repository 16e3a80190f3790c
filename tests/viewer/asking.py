"""Asking a running viewer what its page asks."""

from contextlib import contextmanager

import httpx
import numpy as np
import simplejpeg

from slidesurv.workflows.view import open_viewer


class Asker:
    def __init__(self, client):
        self.client = client
        self.study = self.json("study")

    def get(self, path):
        return self.client.get(path).raise_for_status()

    def json(self, path):
        return self.get(path).json()

    def floats(self, path):
        return np.frombuffer(self.get(path).content, "<f4")

    def picture(self, path):
        return simplejpeg.decode_jpeg(self.get(path).content)

    def slide(self, slide_id):
        return f"slides/{self.study['slides'].index(slide_id)}"

    def patient(self, patient_id, model=0):
        ids = [patient["id"] for patient in self.study["patients"]]
        return f"models/{model}/patients/{ids.index(patient_id)}"

    def maps(self, patient_id, model=0):
        return self.json(f"{self.patient(patient_id, model)}/maps")


@contextmanager
def asking(study, **options):
    with (
        open_viewer(study, browser=False, **options) as viewer,
        httpx.Client(base_url=viewer.url, trust_env=False, timeout=120) as client,
    ):
        yield Asker(client)
