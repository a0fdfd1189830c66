"""Holds a call back while it, or what came before it, is compared with other hosts.

A comparison through the store is too slow for every call. But a training loop repeats itself, so it
is made only for a call that is new, at a barrier, and at the end of a group. The rank posts its
latest calls and reads those of a few partners. A partner whose own call is familiar posts nothing,
and its watchdog answers for it. Every wait is bounded, and draws on a budget.

Under "strict" every call is posted too, under its own number. Nobody then has to wait, because the
later of two ranks finds what the earlier one has posted.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from safecoll._checks.exchange import messages
from safecoll._checks.exchange.channel import Channel
from safecoll._checks.mismatch.answers import Finding, PeerWait, Presence, Query
from safecoll._checks.mismatch.budget import Budget, Hold, Use
from safecoll._checks.mismatch.comparison import Comparison
from safecoll._checks.mismatch.window import Window
from safecoll._checks.record.events import Conflict, RecordedCall
from safecoll._checks.record.shared_table import DESCRIPTIONS, ENTRIES

# Under "strict", keys are used again after so many collectives, and so many sends or receives.
_STRICT_SLOTS = 1024
_STRICT_P2P_SLOTS = 256


@dataclass(eq=False)
class _Group:
    """What the gate keeps of one group."""

    # How many collectives and p2p calls it had made when all of its calls were last compared.
    checked: int = 0
    checked_p2p: int = 0
    # The budget's pauses, as its latest post has them.
    paused_until: dict[str, float] = field(default_factory=dict)
    # Under "strict", by key: what this rank last found there.
    first_arrivals: dict[str, bytes] = field(default_factory=dict)


class Gate:
    """Holds a call back while it is compared with those of ranks on other hosts.

    A rank has one. Only the program's threads use it, and each has a wait of its own.
    """

    def __init__(self, channel: Channel, budget: Budget, has_left: Callable[[int], bool]) -> None:
        self._channel = channel
        self._budget = budget
        self._presence = Presence(channel, has_left)
        self._groups: weakref.WeakKeyDictionary[Comparison, _Group] = weakref.WeakKeyDictionary()

    def check_new_call(
        self, hold: Hold, group: Comparison, p2p: RecordedCall | None
    ) -> Finding | None:
        call_log = group.call_log
        if not call_log.is_compared or self._is_paused(group, "new calls"):
            return None
        if p2p:
            queries = [Query(group, p2p.peer or 0, p2p_ops=[p2p])]
        else:
            partners = self._partners(group, call_log.latest_with_splits == call_log.count)
            queries = [Query(group, partner, call_log.count) for partner in partners]
        self.post(group)
        return PeerWait(self._channel, self._presence, "new calls", hold).ask(queries)

    def check_barrier(
        self, hold: Hold, own: Comparison, groups: Iterable[Comparison], is_new: bool
    ) -> Finding | None:
        """Compare the calls so far of each of `groups` whose ranks all come to the barrier."""
        due = [
            each
            for each in groups
            if self._has_unchecked_calls(each, each is own, ENTRIES) and self._is_within(each, own)
        ]
        if not due or self._is_paused(own, "barriers"):
            if not is_new:
                return None
            return self.check_new_call(hold, own, None)
        # The barrier's own group comes last, so that its post shows the others to be there too.
        due = [*(each for each in due if each is not own), own]
        queries = self._queries_of_all_calls(due, is_final=False)
        return PeerWait(self._channel, self._presence, "barriers", hold, own).ask(queries)

    def check_last_calls(self, hold: Hold, groups: Iterable[Comparison]) -> Finding | None:
        due = [each for each in groups if self._has_unchecked_calls(each, False, DESCRIPTIONS)]
        queries = self._queries_of_all_calls(due, is_final=True)
        return PeerWait(self._channel, self._presence, "last calls", hold).ask(queries)

    def check_strictly(self, group: Comparison, call: RecordedCall) -> Finding | None:
        call_log = group.call_log
        window = group.window_of(call)
        if call.route:
            is_send, peer, tag = call.route
            ends = (call_log.index, peer) if is_send else (peer, call_log.index)
            slot = hash((tag, call.number)) % _STRICT_P2P_SLOTS
            conflict = self._exchange(group, f"pair/{ends[0]}/{ends[1]}/{slot}", window, [peer])
        else:
            conflict = self._meet_the_first_arrival(group, window)
        if call.event.balance is not None and not conflict:  # Splits pair up with every rank's.
            others = [each for each in range(len(call_log.members)) if each != call_log.index]
            conflict = self._exchange(
                group, f"splits/{call.number % _STRICT_SLOTS}", window, others
            )
        # Until a call has finished, a rank of this host may not have joined the shared memory.
        if self._channel.store.failure and not call_log.is_on_one_host and call_log.count > 2:
            self._channel.warn_of_the_store()
        return Finding(call_log, conflict) if conflict else None

    def _exchange(
        self, group: Comparison, kind: str, window: Window, partners: list[int]
    ) -> Conflict | None:
        key = group.key_of(kind, group.call_log.index)
        group.own_keys.add(key)
        self._channel.post(key, window, is_remote=True)
        for partner in partners:
            theirs = self._channel.posted(Window, group.key_of(kind, partner), is_remote=True)
            conflict = group.conflict_in(partner, theirs, "strict") if theirs else None
            if conflict:
                return conflict
        return None

    def _meet_the_first_arrival(self, group: Comparison, window: Window) -> Conflict | None:
        """Offer this call under a key that all ranks share, and compare the one found there."""
        call_log = group.call_log
        slot = window.last % _STRICT_SLOTS
        key = group.key_of("strict", slot)
        if slot % len(call_log.members) == call_log.index:
            group.own_keys.add(key)
        known = self._state_of(group).first_arrivals
        text = messages.encode(window)
        expected = known.get(key, b"")
        while found := self._channel.store.compare_set(
            key, expected, b"%d %s" % (call_log.index, text)
        ):
            known[key] = found
            if found.endswith(text) or found == expected:
                break
            # An old call, one that this rank has taken back, or junk is replaced.
            with contextlib.suppress(ValueError):
                first, theirs = found.split(b" ", 1)
                posted = messages.decode(Window, theirs)
                is_a_peer = int(first) != call_log.index and 0 <= int(first) < len(call_log.members)
                if is_a_peer and posted.last >= window.last:
                    return group.conflict_in(int(first), posted, "strict")
            expected = found
        return None

    # What to ask, and whom

    def _state_of(self, group: Comparison) -> _Group:
        if group not in self._groups:
            self._groups[group] = _Group()
        return self._groups[group]

    def _has_unchecked_calls(self, group: Comparison, but_the_latest: bool, safe_lead: int) -> bool:
        """Whether it has calls since its last barrier that shared memory may not have compared.

        Shared memory can miss a call of a rank that is more than `safe_lead` ahead of a peer.
        """
        call_log = group.call_log
        state = self._state_of(group)
        if (
            call_log.traits.has_optional_calls
            or not call_log.is_compared
            or len(call_log.members) == 1
        ):
            return False
        count = call_log.count - but_the_latest
        if call_log.is_on_one_host:
            is_unread = max(call_log.unread, call_log.latest_with_splits) > state.checked
            return is_unread or count - state.checked > safe_lead
        if count == state.checked:  # Barriers in a row need no comparison.
            state.checked = call_log.count
        shm = self._channel.shm
        is_remote = any(rank != shm.rank and rank not in shm.peers for rank in call_log.members)
        has_p2p = call_log.p2p_log and call_log.p2p_log.total > state.checked_p2p
        return is_remote and (count > state.checked or bool(has_p2p))

    def _is_within(self, group: Comparison, barrier: Comparison) -> bool:
        members = barrier.call_log.members
        is_everyone = len(members) == self._channel.size
        return is_everyone or group is barrier or set(group.call_log.members) <= set(members)

    def _queries_of_all_calls(self, groups: Iterable[Comparison], is_final: bool) -> list[Query]:
        queries = []
        for group in groups:
            call_log = group.call_log
            state = self._state_of(group)
            if call_log.count > state.checked and call_log.is_compared:
                partners = self._partners(group, call_log.latest_with_splits > state.checked)
                queries += [Query(group, partner, call_log.count) for partner in partners]
            remote = group.pairing.remote()
            for peer in group.pairing.unpaired_peers():
                halves = [each for each in remote if each.peer == peer]
                queries.append(Query(group, peer, p2p_ops=halves))
            state.checked = call_log.count
            if call_log.p2p_log:
                state.checked_p2p = call_log.p2p_log.total
            else:
                state.checked_p2p = 0
            self.post(group, is_final)
        return queries

    def _partners(self, group: Comparison, sums_splits: bool) -> list[int]:
        """The nearest rank before this one on another host, and the group's first such rank.

        The first kind make a ring, in which any disagreement shows. With the second, no two ranks
        that disagree on a new call both send it.
        """
        call_log = group.call_log
        local = self._channel.shm.peers
        size = len(call_log.members)
        if sums_splits and self._budget.can_afford(size):
            return [index for index in range(size) if index != call_log.index]

        def first_remote(indices: Iterable[int]) -> set[int]:
            for index in indices:
                if index != call_log.index and call_log.members[index] not in local:
                    return {index}
            return set()

        before = first_remote((call_log.index - step) % size for step in range(1, size))
        partners = before | first_remote(range(size))
        if call_log.is_on_one_host or call_log.unread > self._state_of(group).checked:
            partners |= {(call_log.index - 1) % size, (call_log.index + 1) % size}
        return sorted(partners)

    # Posting

    def _is_paused(self, group: Comparison, use: Use) -> bool:
        """The group's partners are told once, so that they do not wait for this rank."""
        if not self._budget.is_paused(use):
            return False
        if self._state_of(group).paused_until.get(use) != self._budget.paused_until.get(use):
            self.post(group)
        return True

    def post(self, group: Comparison, is_final: bool = False) -> None:
        call_log = group.call_log
        state = self._state_of(group)
        state.paused_until = self._budget.paused_until
        window = group.unpublished()._replace(paused_until=state.paused_until, is_final=is_final)
        key = group.key_of("posted", call_log.index)
        group.own_keys.add(key)
        self._channel.post(key, window, is_remote=not call_log.is_on_one_host)
