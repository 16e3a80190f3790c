"""Fetching slides on several threads: resumed, retried, and verified before they get their name."""

import hashlib
import os
import queue
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import httpx

from slidesurv.sources.gdc import api
from slidesurv.sources.gdc.catalogue import RemoteSlide

#: After this many slides in a row have used up their retries, the service is taken to be down.
GIVE_UP_AFTER = 8
_POLL_SECONDS = 0.2
_NOT_TRIED = "not tried, since the server had stopped answering"


@dataclass(frozen=True)
class Arrival:
    slide: RemoteSlide
    #: Why it could not be fetched, if it could not.
    fault: str | None = None


class _StoppedError(Exception):
    pass


def partial_path(staging: Path, slide: RemoteSlide) -> Path:
    """Named for the content, so that bytes of a file that has since been replaced are not kept."""
    return staging / f"{slide.file_id}.{slide.md5 or slide.size}.part"


def bytes_in(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


class Downloads:
    """Fetches slides into ``folder`` in the background, for as long as the block lasts.

    At most ``window`` slides are under way or waiting for the caller, which bounds the disk that
    a caller who deletes them needs. The threads are daemons: one that is waiting on a silent
    server does not hold up Ctrl-C.
    """

    def __init__(
        self,
        client: httpx.Client,
        slides: Sequence[RemoteSlide],
        *,
        folder: Path,
        staging: Path,
        threads: int,
        window: int,
    ) -> None:
        self._client, self._folder, self._staging = client, folder, staging
        self._slides = slides
        self._waiting = iter(slides)
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(threads)]
        self._room = threading.Semaphore(window)
        self._stop = threading.Event()
        self._writing = threading.Lock()
        self._arrived: queue.SimpleQueue[Arrival | Exception] = queue.SimpleQueue()
        self._reached = dict.fromkeys(slides, 0)
        self._unanswered = 0

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._writing:
            self._stop.set()
        self._room.release(len(self._threads))

    @property
    def bytes_done(self) -> int:
        return sum(self._reached.values())

    def batches(self, most: int) -> Iterator[list[Arrival]]:
        """What has arrived, several times a second; often nothing.

        A batch leaves the window when the next is asked for. A full disk is raised here.
        """
        left = len(self._slides)
        while left:
            batch: list[Arrival] = []
            try:
                while len(batch) < most:
                    arrival = self._arrived.get(not batch, _POLL_SECONDS)
                    if isinstance(arrival, Exception):
                        raise arrival
                    batch.append(arrival)
            except queue.Empty:
                pass
            yield batch
            left -= len(batch)
            for _ in batch:
                self._room.release()

    def _work(self) -> None:
        while self._room.acquire() and not self._stop.is_set():
            with self._writing:
                slide = next(self._waiting, None)
            if slide is None:
                return
            try:
                fault = _NOT_TRIED if self._unanswered >= GIVE_UP_AFTER else self._fetch(slide)
            except Exception as error:  # noqa: BLE001 - raised again in the caller's thread
                self._arrived.put(error)
                return
            self._reached[slide] = slide.size
            self._arrived.put(Arrival(slide, fault))

    def _fetch(self, slide: RemoteSlide) -> str | None:
        target, part = self._folder / slide.name, partial_path(self._staging, slide)
        if bytes_in(target) == slide.size:
            return None
        if bytes_in(verified := self._staging / slide.name) == slide.size:
            verified.replace(part)  # A job that was to extract it got no further.
        # A wrong checksum may come from bytes that an earlier job left, so start afresh once.
        for _ in range(2):
            self._reached[slide] = bytes_in(part)
            try:
                while bytes_in(part) < slide.size:
                    api.retrying(self._stop.wait)(self._continue, slide, part)
            except api.RefusedError as error:
                return api.explain(error)
            except api.PASSING as error:
                self._unanswered += 1
                return f"the download kept failing: {api.explain(error)}"
            self._unanswered = 0
            sound = _is_whole(part, slide)
            with self._writing:
                self._require_running()
                if sound:
                    self._folder.mkdir(exist_ok=True)
                    part.replace(target)
                    return None
                part.unlink()
        return "its checksum or size differed from the GDC's listing, in two downloads"

    def _continue(self, slide: RemoteSlide, part: Path) -> None:
        """One request. A fault counts against the retries only if the request got no further."""
        self._require_running()
        furthest = self._reached[slide]
        try:
            self._request(slide, part)
        except api.PASSING:
            if self._reached[slide] == furthest:
                raise

    def _request(self, slide: RemoteSlide, part: Path) -> None:
        start = bytes_in(part)
        headers = {"Accept-Encoding": "identity"}
        if start:
            headers["Range"] = f"bytes={start}-{slide.size - 1}"
        with self._client.stream("GET", f"data/{slide.file_id}", headers=headers) as response:
            if response.status_code == 416:
                part.unlink(missing_ok=True)
                raise api.TransientError("the server refused to resume")
            api.require_success(response)
            at = 0  # Anything but a partial reply is the whole file.
            if response.status_code == 206:
                offered = re.match(
                    r"bytes[ =](\d{1,18})-", response.headers.get("Content-Range", "")
                )
                if not offered or (at := int(offered[1])) > start:
                    part.unlink(missing_ok=True)
                    raise api.TransientError("the server sent another part than was asked for")
            with self._writing:
                self._require_running()
                part.touch()
            with part.open("r+b") as file:
                file.seek(at)
                for chunk in response.iter_bytes():
                    with self._writing:
                        self._require_running()
                        # One byte too many is enough to fail the check of its size.
                        at += file.write(chunk[: slide.size + 1 - at])
                        file.flush()
                    self._reached[slide] = max(self._reached[slide], at)
                    if at > slide.size:
                        return
        if at < slide.size:
            raise api.TransientError(f"the reply ended after {at:,} of {slide.size:,} bytes")

    def _require_running(self) -> None:
        if self._stop.is_set():
            raise _StoppedError


def _is_whole(part: Path, slide: RemoteSlide) -> bool:
    with part.open("rb+") as file:
        os.fsync(file.fileno())
        md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    return bytes_in(part) == slide.size and slide.md5 in ("", md5)
