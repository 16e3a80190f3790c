"""Which columns of a table hold the outcome that was asked for."""

import re
from dataclasses import dataclass, replace

from slidesurv.cohort import cells, headers
from slidesurv.cohort.dates import is_date
from slidesurv.cohort.findings import Findings
from slidesurv.cohort.headers import Meaning, Role
from slidesurv.cohort.tables import Table, quoted
from slidesurv.errors import InputError
from slidesurv.settings import Settings

#: The headers' endpoints that serve for each ``--endpoint``, best first.
_SERVING = {"os": ("os",), "dss": ("dss",), "pfi": ("pfi", "pfs")}
_PLAIN_FORM = ("time", "event")


@dataclass(frozen=True)
class Clock:
    """Where the time comes from: one column, or one for the dead and one for the rest."""

    columns: tuple[str, ...]
    #: Given where ``columns`` hold dates.
    start: str | None = None


@dataclass(frozen=True)
class OutcomeColumns:
    #: Several are equally good candidates, which have to agree.
    clocks: tuple[Clock, ...]
    #: Likewise. With none, a date of death is the event.
    events: tuple[str, ...]
    #: The endpoint that the headers or the user named, such as "os" or "dfs".
    endpoint: str | None
    #: Other columns that tell of death, against which the events can be checked.
    witnesses: tuple[str, ...]


def choose_columns(table: Table, settings: Settings) -> OutcomeColumns:
    findings = Findings()
    meanings = {name: said for name in table.columns if (said := _meaning(table, name)).role}
    clocks: list[Clock] = []
    events: list[str] = []
    with findings.collecting():
        clocks = _given_clock(table, settings, meanings)
    with findings.collecting():
        if settings.event_column:
            events = [table.require(settings.event_column, "--event-column")]
    findings.refuse_if_any()
    given = [*(name for clock in clocks for name in clock.columns), *events]
    named = _named_endpoint(table, settings, clocks, events)
    search = _Search(table, meanings, named or settings.endpoint, given)
    if not given and "endpoint" not in settings.model_fields_set:
        search.refuse_two_outcomes()
    with findings.collecting():
        clocks = clocks or search.clocks(settings)
    with findings.collecting():
        if not events and (not clocks or search.events() or not _tells_death(clocks[0])):
            events = search.events() or search.refuse("events", "--event-column")
    findings.refuse_if_any()
    if not (settings.time_column or settings.end_column):
        _refuse_unread_deaths(table, clocks[0], meanings)
    used = [headers.meaning(name) for name in (*events[:1], *clocks[0].columns)]
    endpoint = next((said.endpoint for said in used if said.endpoint), None)
    if endpoint is None and settings.endpoint != "os":
        endpoint = settings.endpoint
    elif endpoint is None and used[0].of_life:
        endpoint = "os"
    witnesses = [
        name
        for name, said in meanings.items()
        if said.role == "event" and said.endpoint in (None, endpoint) and name not in events
    ]
    return OutcomeColumns(tuple(clocks), tuple(events), endpoint, tuple(witnesses))


def _meaning(table: Table, column: str) -> Meaning:
    """The header's meaning, settled by the values where it leaves the kind open, as "OS" does."""
    said, as_date = headers.meaning(column), headers.meaning(f"{column} date")
    if not said.role and not as_date.role:
        return said
    values = table.present(column).unique()
    if as_date.role and 2 * sum(map(is_date, values[:20])) > len(values[:20]):
        return as_date
    if not said.role:
        return said
    numbers = [value for value in values if cells.is_number(value)]
    if not len(values):
        # Where nobody died, the column of deaths is empty and still has its meaning.
        return said if said.role.startswith("death") else Meaning()
    if said.role != "time or event":
        return said
    coded = all(re.fullmatch(r"[012]([.,]0*)?", number) for number in numbers)
    if coded and len(values) > 12:
        return Meaning()
    return replace(said, role="event" if coded else "time")


def _given_clock(table: Table, settings: Settings, meanings: dict[str, Meaning]) -> list[Clock]:
    if settings.time_column and (settings.start_column or settings.end_column):
        raise InputError(
            "--time-column and the date columns each give the time.\nKeep one or the other."
        )
    if name := settings.time_column:
        names = [name] if table.find(name) else [part.strip() for part in name.split(",", 1)]
        return [Clock(_death_first([table.require(each, "--time-column") for each in names]))]
    if not settings.start_column and not settings.end_column:
        return []
    if len(settings.end_column) > 2:
        raise InputError("--end-column names over two columns.\nGive end, or death,last-contact.")
    ends = _death_first([table.require(name, "--end-column") for name in settings.end_column])
    start = settings.start_column and table.require(settings.start_column, "--start-column")
    return [_date_clock(table, meanings, start, ends)]


def _death_first(names: list[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=lambda n: str(headers.meaning(n).role).startswith("contact")))


def _tells_death(clock: Clock) -> bool:
    return len(clock.columns) == 2 and clock.start is not None


def _refuse_unread_deaths(table: Table, clock: Clock, meanings: dict[str, Meaning]) -> None:
    """The last contact is no time of death, if some header that was not understood has that."""
    if not str(meanings[clock.columns[0]].role).startswith("contact"):
        return
    for name in table.columns:
        text = headers.key(name)
        if re.search("death|died|deceased", text) and re.search("date|day|month|time", text):
            option = "--end-column" if clock.start else "--time-column"
            raise InputError(
                f'{table.name}: "{name}" may have the times of death.\n'
                f'If so, add {option} "{name},{clock.columns[0]}"; if not, '
                f'{option} "{clock.columns[0]}".'
            )


def _with_role(meanings: dict[str, Meaning], role: Role) -> list[str]:
    return [name for name, said in meanings.items() if said.role == role]


def _date_clock(
    table: Table, meanings: dict[str, Meaning], start: str | None, ends: tuple[str, ...]
) -> Clock:
    starts = [start] if start else _with_role(meanings, "start date")
    death, contact = _with_role(meanings, "death date"), _with_role(meanings, "contact date")
    single = _with_role(meanings, "end date")
    problems = []
    if len(starts) != 1:
        found = f"{quoted(starts)} could each be" if starts else "no header names"
        problems.append(
            f"{table.name}: {found} the date on which follow-up starts.\n"
            "Name it with --start-column."
        )
    if not ends:
        if len(death) == len(contact) == 1 and not single:
            ends = (*death, *contact)
        elif len(single) == 1 or len(death + contact + single) == 1:
            ends = tuple(single or death or contact)
        else:
            problems.append(
                f"{table.name}: it is unclear which column has the date on which follow-up ends.\n"
                "Name it with --end-column, or two as --end-column death,last-contact."
            )
    if problems:
        raise InputError(*problems)
    return Clock(ends, starts[0])


def _named_endpoint(
    table: Table, settings: Settings, clocks: list[Clock], events: list[str]
) -> str | None:
    """The endpoint in the headers that the user named, which have to agree."""
    names = [*events, *(name for clock in clocks for name in clock.columns)]
    named = [(name, said) for name in names if (said := headers.meaning(name).endpoint)]
    if settings.endpoint != "os":
        named.insert(0, (f"--endpoint {settings.endpoint}", settings.endpoint))
    kinds = [{"pfs": "pfi"}.get(endpoint, endpoint) for _, endpoint in named]
    # Disease-specific survival runs on the clock of overall survival.
    shared_clock = kinds[-2:] == ["dss", "os"] and named[-1][0] not in events
    if len(set(kinds[:-1] if shared_clock else kinds)) > 1:
        raise InputError(
            f"{table.name}: {quoted(name for name, _ in named)} are of different endpoints.\n"
            "Give a time and an event that belong together."
        )
    return named[-1 - shared_clock][1] if named else None


class _Search:
    """Looks for the columns of one endpoint that the user did not name."""

    def __init__(
        self, table: Table, meanings: dict[str, Meaning], endpoint: str, given: list[str]
    ) -> None:
        self._table = table
        self._meanings = {name: said for name, said in meanings.items() if name not in given}
        self._all = meanings
        self._endpoint = endpoint
        self._given = given

    def events(self) -> list[str]:
        if own := self._of_endpoint("event"):
            return own
        if self._endpoint != "os":
            return self._shared("event", "time")
        general = self._general("event")
        plain = [name for name in general if headers.key(name) == "event"]
        of_life = [name for name in general if self._meanings[name].of_life]
        if self._orphaned("time", "event") and not self._general_pair():
            return of_life
        return plain or general

    def clocks(self, settings: Settings) -> list[Clock]:
        times = self._of_endpoint("time")
        if not times and self._endpoint == "dss" and self._has_own("event"):
            times = self._of_endpoint("time", "os") or self._general("time")
        elif not times and self._endpoint != "os":
            times = self._shared("time", "event")
        if times or self._endpoint != "os":
            return [Clock((name,)) for name in times or self.refuse("times", "--time-column")]
        times = self._general("time")
        if self._orphaned("event", "time") and not self._general_pair():
            times = [name for name in times if self._meanings[name].of_life]
        death, contact = self._general("death time"), self._general("contact time")
        # Beside days to death, a bare "follow-up" is that of the living.
        follow = [name for name in times if re.search("follow|fu", headers.key(name))]
        if death and (contact or follow) and follow == times:
            return [Clock((dead, alive)) for dead in death for alive in contact or follow]
        plain = [name for name in times if headers.key(name) == "time"]
        if times := plain or times or death or contact:
            return [Clock((name,)) for name in times]
        if any(str(said.role).endswith("date") for said in self._meanings.values()):
            return [_date_clock(self._table, self._meanings, None, ())]
        self.refuse("times", "--time-column, or dates with --start-column and --end-column")
        return []

    def refuse_two_outcomes(self) -> None:
        plain = [self._table.find(name) for name in _PLAIN_FORM]
        overall = [*self._of_endpoint("time")[:1], *self._of_endpoint("event")[:1]]
        if all(plain) and len(overall) == 2:
            pairs = zip(plain, overall, strict=True)
            if not all(self._table[str(a)].equals(self._table[b]) for a, b in pairs):
                raise InputError(
                    f"{self._table.name}: has two outcomes, {quoted(plain)} and {quoted(overall)}."
                    "\nAdd --endpoint os for the second, or --time-column and --event-column."
                )

    def refuse(self, what: str, option: str) -> list[str]:
        others = {said.endpoint for said in self._all.values()} - {None, self._endpoint}
        offers = [name for name, serving in _SERVING.items() if others & set(serving)]
        hint = "".join(f", or add --endpoint {name}" for name in offers if name != self._endpoint)
        raise InputError(
            f"{self._table.name}: no header clearly names the {what} of "
            f"{self._endpoint.upper()}.\nName the column with {option}{hint}. "
            + self._table.listing()
        )

    def _of_endpoint(self, role: Role, endpoint: str | None = None) -> list[str]:
        endpoint = endpoint or self._endpoint
        for serving in _SERVING.get(endpoint, (endpoint,)):
            names = _with_role(self._meanings, role)
            if found := [name for name in names if self._meanings[name].endpoint == serving]:
                return found
        return []

    def _general(self, role: Role) -> list[str]:
        return [n for n in _with_role(self._meanings, role) if not self._meanings[n].endpoint]

    def _has_own(self, role: Role) -> bool:
        serving = _SERVING.get(self._endpoint, (self._endpoint,))
        return any(said.role == role and said.endpoint in serving for said in self._all.values())

    def _general_pair(self) -> bool:
        """Whether a time and an event name no endpoint, and so belong to each other."""
        roles = {said.role for said in self._all.values() if not said.endpoint}
        return bool(self._given) or roles >= {"time", "event"}

    def _orphaned(self, role: Role, partner: Role) -> set[str | None]:
        """Other endpoints with a ``role`` column and no partner: a general one may be theirs."""
        have, paired = (
            {said.endpoint for said in self._all.values() if said.role == each}
            for each in (role, partner)
        )
        return have - paired - {None, self._endpoint}

    def _shared(self, role: Role, partner: Role) -> list[str]:
        """A general column serves another endpoint than OS only where nothing else claims it."""
        rivals = [said for said in self._all.values() if said.role == partner]
        if len(rivals) > 1 or not self._has_own(partner):
            return []
        return [name for name in self._general(role) if not self._meanings[name].of_life]
