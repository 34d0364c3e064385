"""The order of a table's rows, and where its episodes end and its gaps are."""

import numpy as np

from rl_training.datasets import clocks, machines
from rl_training.datasets.clocks import DAY, grouped, joined_in, share
from rl_training.datasets.columns import Columns
from rl_training.datasets.dataset import Account, DatasetError, counted
from rl_training.datasets.motion import Motion
from rl_training.datasets.names import has_role
from rl_training.datasets.roles import Roles
from rl_training.datasets.source import share_matching
from rl_training.datasets.stamps import has_dates

_UNIX_SECONDS = (3e8, 5e9)
_ORDERS = {"reversed": "Its rows are newest first", "mended": "Some rows are out of order"}


class Timeline:
    """`rows` are in time order, machine by machine. `ends` and `gaps` mark the row before each.

    It takes from `roles` each guess that the whole column does not bear out.
    """

    def __init__(
        self, columns: Columns, roles: Roles, account: Account, suspects: list[int]
    ) -> None:
        self._columns, self._roles, self._account = columns, roles, account
        self._source, self._suspects = columns.source, suspects
        self._motion = Motion([columns.readings(column) for column in roles.observed])
        self._placed = np.ones(columns.rows, bool)
        self._placed[[*self._source.remarks, *self._source.broken]] = False
        self._groups = np.zeros(columns.rows, np.int32)
        self._in_blocks, self._is_dated, self._is_sorted = True, False, False
        self._read_labels()
        self._time = self._read_time()
        self._steps = {column: columns.exact(column) for column in roles.step + roles.index}
        self.rows = np.flatnonzero(self._placed)
        if len(self.rows):
            self._put_in_order()
        self.ends = np.append(~joined_in(self._groups, self.rows), True)[: len(self.rows)]
        self.gaps = np.zeros(len(self.rows), bool)

    def _name(self, column: int) -> str:
        return repr(self._source.header[column])

    def _leave_out(self, missing: np.ndarray, column: int, wanted: str) -> None:
        if (missing := missing & self._placed).any():
            fault = self._columns.fault(int(missing.argmax()), column, wanted)
            if 2 * missing.sum() > self._placed.sum():
                advice = "Fill it in, or add it to dataset.ignore"
                raise DatasetError(f"{fault}, and most rows are like it. {advice}.")
            self._account.add_loss(f"{counted(missing.sum(), 'row')} without {wanted} ({fault})")
            self._placed &= ~missing

    def _read_labels(self) -> None:
        for column in list(self._roles.episode):
            codes, labels = self._columns.labels(column)
            name, sample = self._source.header[column], self._source.sample[column]
            is_reading = share_matching(sample.cast("string"), r"^-?\d+[.,]\d*[1-9]") > 0.5
            if column not in self._roles.named and (
                not labels
                or (len(labels) > 0.9 * len(codes) > 3)
                or (not has_role(name, "episode") and (is_reading or share(codes < 0) > 0.5))
            ):
                self._roles.episode.remove(column)
                continue
            self._leave_out(codes < 0, column, "an episode")
            self._groups = clocks.combined(self._groups, codes)

    def _read_time(self) -> np.ndarray | None:
        if not (parts := self._roles.time):
            return None
        values = [self._columns.exact(column) for column in parts]
        for column, part in zip(parts, values, strict=True):
            self._leave_out(~np.isfinite(part), column, "a time")
        self._require_shared_times(values[0])
        self._is_dated = any(has_dates(self._source.sample[column]) for column in parts)
        if self._roles.calendar:
            self._is_dated = True
            return clocks.calendar_seconds(dict(zip(self._roles.calendar, values, strict=True)))
        if len(parts) > 1:
            return values[0] + values[1] % DAY
        if self._columns.is_stamp(parts[0]) and not self._is_dated:
            return clocks.past_midnight(values[0])
        typical = values[0][self._placed.argmax()]
        self._is_dated |= _UNIX_SECONDS[0] < typical < _UNIX_SECONDS[1]
        return values[0]

    def _require_shared_times(self, times: np.ndarray) -> None:
        """A historian may give each tag its own timestamps, so that a row is no one moment."""
        for column in self._roles.other_times:
            usual = clocks.usual_interval(np.abs(np.diff(times)))
            if (apart := np.abs(self._columns.exact(column) - times) > usual / 2).any():
                raise DatasetError(
                    f"{self._columns.place(int(apart.argmax()), column)} is not the time in "
                    f"{self._name(self._roles.time[0])}. Export all tags at the same times."
                )

    def _keep_true_counters(self) -> None:
        roles = self._roles
        for column in list(roles.step):
            values, name = self._steps[column], self._source.header[column]
            if column not in roles.named and share(np.diff(values[self.rows]) == 0) > 0.2:
                self._part_machines(values, column)
            moves = np.diff(values[grouped(self._groups, self.rows)])
            # What is observed may count down, and T may be a temperature.
            must_rise = column in roles.observed or name == "T"
            if column in roles.named or (
                clocks.counts_steps(values, self._groups, self.rows)
                and (not must_rise or share(moves == 1) >= 0.5)
            ):
                self._leave_out(~np.isfinite(values), column, "a step number")
            else:
                roles.step.remove(column)
        self.rows = np.flatnonzero(self._placed)
        if roles.step or roles.time:
            roles.index = []
        for column in roles.index:
            rows = grouped(self._groups, self.rows)
            moves = np.diff(self._steps[column][rows])[joined_in(self._groups, rows)]
            if share(moves < 0) > 0.35 and not roles.next_obs:
                raise DatasetError(
                    f"{self._name(column)} does not count up. If it gives the order in time, set "
                    "dataset.step to it. If the rows are oldest first, add it to dataset.ignore."
                )

    def _put_in_order(self) -> None:
        self._keep_true_counters()
        roles, codes = self._roles, self._groups[self.rows]
        self._in_blocks = not machines.is_interleaved(codes)
        if self._time is not None:
            self._sort(self._time, roles.time[-1])
        elif roles.step:
            self._sort(self._steps[roles.step[0]], roles.step[0])
        elif not self._in_blocks:
            if machines.is_shuffled(codes) and not roles.next_obs:
                raise DatasetError(
                    f"the values of {self._name(roles.episode[-1])} are mixed in no order, and no "
                    "column gives the order of its rows. Set dataset.time or dataset.step, or sort "
                    "the rows. If it names no episode or machine, add it to dataset.ignore."
                )
            self.rows, roles.index = grouped(self._groups, self.rows), []

    def _sort(self, clock: np.ndarray, column: int) -> None:
        roles = self._roles
        if self._is_dated and self._has_repeats(clock):
            if clock is not self._time or not roles.step:
                self._part_machines(clock, column)
            self._drop_copies(clock)
        rows, how = clocks.in_time_order(clock, self._groups, self.rows)
        repeats = (np.diff(clock[rows]) == 0) & joined_in(self._groups, rows)
        if share(repeats) > 0.2 or (how == "sorted" and repeats.any()):
            if self._part_machines(clock, column):
                self._sort(clock, column)
                return
            if roles.step and clock is self._time:
                step = self._steps[roles.step[0]]
                if how == "sorted" or share(np.diff(step[rows])[repeats] < 0) > 0.5:
                    rows = rows[np.lexsort((step[rows], clock[rows], self._groups[rows]))]
            elif roles.next_obs:
                rows, how = grouped(self._groups, self.rows), ""
            else:
                self._require_one_machine(clock, rows, column, how)
        starts = np.flatnonzero(np.append(True, ~joined_in(self._groups, rows)))
        if len(np.unique(first := clock[rows[starts]])) == len(starts) > 1:
            rows = rows[np.argsort(np.repeat(first, np.diff([*starts, len(rows)])), kind="stable")]
        if how:
            cause = _ORDERS.get(how, "Its rows are in no order")
            self._account.notes.append(f"{cause}, so they were sorted by {self._name(column)}")
        self.rows, self._is_sorted = rows, how in ("sorted", "mended")

    def _has_repeats(self, clock: np.ndarray) -> bool:
        rows = grouped(self._groups, self.rows)
        intervals = np.diff(clock[rows])[joined_in(self._groups, rows)]
        return not ((intervals > 0).all() or (intervals < 0).all())

    def _twins(self, clock: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows by time, those that repeat a time, and the copies among them."""
        sums = np.zeros(self._columns.rows)
        for weight, column in enumerate(self._roles.observed + self._roles.actions, 2):
            values = np.nan_to_num(self._columns.readings(column).astype(float), nan=np.pi)
            sums += np.log(weight) * values.reshape(len(sums), -1).sum(1)
        rows = self.rows[np.lexsort((sums[self.rows], clock[self.rows], self._groups[self.rows]))]
        repeats = np.append(False, (np.diff(clock[rows]) == 0) & joined_in(self._groups, rows))
        return rows, repeats, repeats & np.append(False, np.diff(sums[rows]) == 0)

    def _drop_copies(self, clock: np.ndarray) -> None:
        """Exports that overlap have rows twice. Under coarse stamps, equal rows are true steps."""
        rows, repeats, copies = self._twins(clock)
        if copies.any() and share(repeats & ~copies) < 0.1:
            first = f"row {rows[copies].min() + 1}"
            self._account.left_out.append(f"{counted(copies.sum(), 'row')} given twice ({first})")
            self.rows = np.sort(rows[~copies])

    def _part_machines(self, clock: np.ndarray, clock_column: int) -> bool:
        """Look for a column that tells apart the rows of one time."""
        roles, (rows, repeats, copies) = self._roles, self._twins(clock)
        if share(repeats & ~copies) < 0.1 or share(copies) > 0.6:
            return False
        among = machines.could_label(self._columns, roles.free + roles.observed)[:48]
        self._columns.load(labels=among)
        moments = np.cumsum(~repeats)
        for column in (column for column in among if column not in roles.episode):
            codes, labels = self._columns.labels(column)
            slots = len(np.unique(clocks.combined(moments, codes[rows])))
            most = np.bincount(moments[~copies]).max()
            if slots < 0.99 * np.count_nonzero(~copies) or len(labels) > 2 * most - 1:
                continue
            if column in roles.observed or labels[0].lstrip("-")[:1].isdigit():
                raise DatasetError(
                    f"rows with the same {self._name(clock_column)} differ in "
                    f"{self._name(column)}. If that names machines, set dataset.episode to it. "
                    "If it counts steps, set dataset.step to it."
                )
            self._leave_out(codes < 0, column, "an episode")
            self.rows = self.rows[codes[self.rows] >= 0]
            roles.episode.append(column)
            self._groups, self._in_blocks = clocks.combined(self._groups, codes), False
            return True
        return False

    def _require_one_machine(
        self, clock: np.ndarray, rows: np.ndarray, column: int, how: str
    ) -> None:
        """Stamps also repeat where they are coarse, as when a spreadsheet drops the seconds."""
        joined = joined_in(self._groups, rows)
        repeats = (np.diff(clock[rows]) == 0) & joined
        alike = int(np.median(np.diff(np.flatnonzero(np.r_[True, ~repeats, True]))))
        is_smooth = alike < 2 or self._motion.is_smooth(self._groups, rows, alike)
        is_known = how != "sorted" and is_smooth
        if is_known and how == "reversed":  # the newest day may come first, and still run forwards
            forwards = rows[np.lexsort((rows, clock[rows], self._groups[rows]))]
            is_known = self._motion.prefers(rows, forwards, np.flatnonzero(joined & ~repeats))
        if not is_known:
            first, second = sorted(rows[repeats.argmax() :][:2] + 1)
            raise DatasetError(
                f"rows {first} and {second} have the same {self._name(column)}, so the order of "
                "its rows is not known. If it has several machines, set dataset.episode to a "
                "column that names them. If its rows are one machine's, oldest first, add "
                f"{self._name(column)} to dataset.ignore."
            )

    def cut(self, flagged: np.ndarray) -> None:
        """Find the other ends, and the gaps. `flagged` are the ends that flags give."""
        roles = self._roles
        self.ends |= flagged
        for found in (roles.step, roles.index):  # a row's number may run against its time
            moves = {x: np.diff(self._steps[x][self.rows])[~self.ends[:-1]] for x in found}
            found[:] = [x for x in found if x in roles.named or clocks.rises_evenly(moves[x])]
        for column in roles.step + roles.index:
            jumps = clocks.jumps_in(self._steps[column][self.rows], ~self.ends[:-1], False)
            self.ends[:-1] |= jumps.back
        if self._time is not None:
            self._cut_by_time(self._time[self.rows], roles.time[-1])
        for column in roles.step + roles.index:
            values = self._steps[column][self.rows]
            jumps = clocks.jumps_in(values, ~self.ends[:-1], False)
            self._add_gaps(jumps.ahead, values, jumps.usual, column)
        self._cut_where_rows_were_lost()
        if not roles.next_obs:
            self._look_for_hidden_ends()

    def _cut_by_time(self, times: np.ndarray, column: int) -> None:
        joined, roles, least = ~self.ends[:-1], self._roles, 0.0
        intervals = np.diff(times)[joined]
        usual, is_guess = clocks.usual_interval(intervals), column not in roles.named
        # A program's own loop logs when it ran, which says nothing of the simulated time.
        if is_guess and share(clocks.near(intervals, usual, 0.1) | (intervals == 0)) < 0.9:
            if roles.step and share(clocks.near(intervals, usual, 1e-3)) < 0.5:
                return
            least = 1.0 if self._is_dated and usual < 0.1 else 0.0
        jumps = clocks.jumps_in(times, joined, self._is_dated, least)
        irregular = np.count_nonzero(jumps.ahead)
        if irregular > max(10, len(intervals) / 3) and not roles.next_obs:
            self._look_for_hidden_ends()
            raise DatasetError(
                f"{self._name(column)} moves by {jumps.usual:g} at the median, but by a very "
                f"different amount in {irregular:,} of {len(intervals):,} rows, so its steps "
                "are not equally long. Resample it at one interval. If each row is one step all "
                "the same, remove dataset.time and add the column to dataset.ignore."
            )
        if not self._is_dated:
            self.ends[:-1] |= jumps.back
        self._add_gaps(jumps.back | jumps.ahead, times, jumps.usual, column)

    def _add_gaps(self, found: np.ndarray, values: np.ndarray, usual: float, column: int) -> None:
        found = found & ~(self.ends | self.gaps)[:-1]
        if self._in_blocks and self._roles.episode:  # a label that comes back is a new episode
            for at in np.flatnonzero(found & (np.abs(np.diff(self.rows)) > 1)).tolist():
                row = self.rows[at] + np.sign(self.rows[at + 1] - self.rows[at])
                if self._placed[row] and self._groups[row] != self._groups[self.rows[at]]:
                    self.ends[at], found[at] = True, False
        if found.any():
            at = int(found.argmax())
            move = f"moves by {values[at + 1] - values[at]:g} in place of {usual:g}"
            first = f"before row {self.rows[at + 1] + 1}, where column {self._name(column)} {move}"
            self._account.add_gaps(found, first)
            self.gaps[:-1] |= found

    def _cut_where_rows_were_lost(self) -> None:
        """Without a clock, nothing says that the rows around a lost one or a remark are a step."""
        if self._is_sorted or self._placed.all():
            return
        lost, has_clock = ~self._placed, self._time is not None or bool(self._roles.step)
        if has_clock:
            lost[list(self._source.remarks)] = False
        found = (np.diff(np.cumsum(lost)[self.rows]) != 0) & ~(self.ends | self.gaps)[:-1]
        if found.any() and (self._in_blocks or not has_clock):
            first = f"after row {self.rows[found.argmax()] + 1}"
            self._account.add_gaps(found, f"{first}, because a row that follows is no step")
            self.gaps[:-1] |= found

    def _look_for_hidden_ends(self) -> None:
        hidden = machines.HiddenEnds(self._columns, self._roles, self._motion, self.rows, self.ends)
        self.ends = hidden.found(self._suspects)
