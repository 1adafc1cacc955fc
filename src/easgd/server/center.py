"""The center as a state machine: a request and the time go in, a reply comes out. It has no socket and no thread.

An update is added chunk by chunk as it arrives, and a fetch reads the live center. So a worker that stops half-way
holds neither memory nor a lock, and each coordinate still follows the paper's Algorithm 1.
"""

import logging
import math
import time
import uuid
from dataclasses import asdict
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import msgspec
import torch
from torch import Tensor

from easgd.core import rule
from easgd.core.codec import Codec
from easgd.core.manifest import split
from easgd.core.wire import Wire
from easgd.protocol import messages as m
from easgd.protocol.mirror import Mirror
from easgd.protocol.reference import Reference
from easgd.server import admission, rounds, steering
from easgd.server.frozen import FrozenCenter
from easgd.server.job import Job, Records
from easgd.server.members import Limits, Member, Members
from easgd.server.orders import Orders
from easgd.server.pulls import Pull, Pulls
from easgd.server.shares import Shares
from easgd.util.memory import bytes_of, tensor_of

logger = logging.getLogger("easgd")

# Chunks in flight are shared among the workers, up to two copies of the model or this many.
MIN_CHUNKS_IN_FLIGHT = 16


class Center:
    def __init__(self, limits: Limits, records: Records, now: float) -> None:
        self.limits, self._records = limits, records
        self.members = Members(limits)
        self.orders, self.pulls = Orders(self.members), Pulls(self._begin_pull)
        self._frozen: WeakSet[FrozenCenter] = WeakSet()
        self.job: Job | None = None
        self.closing = False
        self.version = 0
        """Counts the workers' exchanges, each when its last chunk of the model is applied."""
        self._identity: m.Identity | None = None
        self._values = torch.empty(0)
        self._average = torch.empty(0)
        """Of the center's recent moves, under the streaming rule. It soon builds up, and is not saved."""
        self._seeder: Member | None = None
        self._seeded, self._shares = 0, Shares()
        self._references: WeakValueDictionary[tuple[Wire, int, int], Reference] = WeakValueDictionary()
        """By encoding, offset and size. Each lasts as long as a member that uses it."""
        self._job_id = self._incarnation = uuid.uuid4().hex
        self._started, self._version_at_start, self._downtime = now, 0, 0.0
        self._restored = False
        self._origin: tuple[str, float] | None = None
        """Who seeded the center, and when by the wall clock."""
        self._travelled = self._largest_distance = 0.0
        self._active_at = now
        """When any worker last trained, evaluated or transferred."""

    @property
    def is_seeded(self) -> bool:
        return self._identity is not None and self._seeder is None

    @property
    def size(self) -> int:
        return len(self._values)

    def freeze(self) -> FrozenCenter:
        """It is kept as it is for as long as the caller holds it."""
        self._frozen.add(frozen := FrozenCenter(self._values, (member for member in self.members if not member.ended)))
        return frozen

    def handle(self, frames: m.Frames, now: float) -> list[m.Buffer]:
        """The reply's payload may be live memory, good until the next request. With no reply, ask again in a moment."""
        try:
            request, payload = m.decode_request(frames)
            if isinstance(request, m.StatusRequest):
                return m.encode(m.Status(self.describe(now)))
            if isinstance(request, m.Look):
                return self._look(request)
            if isinstance(request, m.Order):
                return m.encode(self.orders.answer(request, self.job if self.is_seeded else None, now))
            if isinstance(request, m.PullRequest):
                return self.pulls.answer(request, now)
            reply = self._answer_worker(request, payload, now)
        except m.ProtocolError as error:
            return m.encode(m.Refused(str(error)))
        if reply and self.job:
            self.job.bytes_received += sum(map(len, frames))
        return reply

    def _answer_worker(self, request: m.Hello | m.MemberRequest, payload: m.Buffer, now: float) -> list[m.Buffer]:
        if isinstance(request, m.Hello):
            return m.encode(self._hello(request, now))
        member = self._admit(request, now)
        if isinstance(member, m.Rejoin):
            return m.encode(member)
        if isinstance(request, m.Fetch) and self.is_seeded:
            return self._fetch(member, request, now)
        if isinstance(request, m.Follow) and self.is_seeded:
            return self._follow(member, request, now)
        return m.encode(self._serve(member, request, payload, now))

    def _hello(self, hello: m.Hello, now: float) -> m.Reply:
        known, resume_info = self.members.get(hello.worker), hello.resume_info
        if known and known.instance == hello.instance and known.session >= hello.session:
            return known.welcome or m.Busy()  # a retry, or a late copy from a connection that was given up
        if self._seeder and self._seeder.name != hello.worker and self.members.is_live(self._seeder, now):
            return m.Busy(self._seeded)
        if refusal := self._refusal(hello, known, now):
            logger.warning("Refused %s: %s", hello.worker, refusal)
            return m.Refused(refusal)
        seeds = not self.is_seeded or bool(resume_info and self._outranks_the_seed(resume_info, now))
        warning = None
        if seeds:
            self._start_seeding(hello, now)
        elif self._identity:
            if names := admission.other_order(hello.identity, self._identity):
                return m.Reorder(names)
            warning = admission.warning_for(hello.identity, self._identity)
            self._identity = admission.completed(self._identity, hello.identity)
        member = Member(hello.worker, hello.instance, hello.session, now, now, now, self.version)
        member.joined_at, member.offers_template = (now, self._shares.total), hello.offers_template
        self.members.add(member, now)
        self._seeder = member if seeds else None
        if self.job:
            self.job.reclaim(lambda worker, _: worker == hello.worker)
            self.job.peak_workers = max(self.job.peak_workers, len(self.members.live(now)))
        logger.info("%s %s", hello.worker, "seeds the center" if seeds else "is back" if resume_info else "joined")
        if seeds and resume_info and resume_info.version:
            logger.warning(
                "This is no new job: %s brings the weights and the progress of an earlier one, with %s exchange(s). "
                "For a new job, give the center and every worker a new folder.",
                hello.worker,
                f"{resume_info.version:,}",
            )
        start: m.Start = (
            "seed" if seeds else "adopt" if resume_info is None or self._has_fallen_behind(resume_info) else "keep"
        )
        origin = self._origin and m.Origin(self._origin[0], max(0.0, time.time() - self._origin[1]))
        plan, self._active_at = self.job.plan if self.job else None, now
        member.welcome = m.Welcome(start, self._resume_info(), plan, len(self.members.live(now)), origin, warning)
        return member.welcome

    def _refusal(self, hello: m.Hello, known: Member | None, now: float) -> str | None:
        live, limits = self.members.live(now), self.limits
        if known in live and known and known.instance != hello.instance and hello.session > 1:
            return f"another worker has joined as {hello.worker}; give each worker its own id"
        if known not in live and len(live) >= limits.max_workers:
            return f"the center has its limit of {limits.max_workers} workers (--max-workers)"
        if not 0 < (size := hello.identity.size()) <= limits.max_parameters:
            return f"the model has {size:,} values; the limit is {limits.max_parameters:,} (--max-parameters)"
        if not self.is_seeded:
            return None
        if (hello.plan is None) != (self.job is None):
            return "workers of easgd.train or of a sampler and workers with a loop of their own cannot share a center"
        assert self._identity is not None
        return admission.model_difference(hello.identity, self._identity) or admission.rule_difference(
            hello.identity, self._identity
        )

    def replan(self, identity: m.Identity, plan: m.Plan) -> None:
        """For a job that hosts its center, and so may resume with another budget, schedule or rule."""
        if self.job and self._identity and not admission.model_difference(identity, self._identity):
            self._identity = msgspec.structs.replace(self._identity, rule=identity.rule)
            self.job.replan(plan)

    def _look(self, look: m.Look) -> list[m.Buffer]:
        if self._identity is None or not self.is_seeded:
            return m.encode(m.Busy(self._seeded, is_seeding=self._seeder is not None))
        if look.identity and (difference := admission.model_difference(look.identity, self._identity)):
            return m.encode(m.Refused(difference))
        if look.identity and (names := admission.other_order(look.identity, self._identity)):
            return m.encode(m.Reorder(names))
        return m.encode(m.Chunk(self.version, 1), bytes_of(self._values[self._span(look)]))

    def _begin_pull(self, best: bool, now: float) -> Pull | m.Reply:
        if self._seeder and self.members.is_live(self._seeder, now):
            return m.Pending("the first worker is sending its weights")
        if self._identity is None or not self.is_seeded:
            return m.Rejected("the center has no model yet; it gets one from its first worker")
        offer, job = m.Offer(self._identity.weights, self._identity.dtype, self.version), self.job
        if best and (job is None or job.scores.best.center is None):
            return m.Rejected("no center has been evaluated yet, so there is no best one; leave out --best")
        if job is None:
            return Pull(offer, self.freeze(), b"", now)
        if job.template.is_expected(self.members.live(now)):
            return m.Pending("a worker has yet to send the export's other files")
        template, kept = job.template.whole or b"", job.scores.best
        offer = msgspec.structs.replace(
            offer,
            step=kept.step if best else job.ledger.totals.steps,
            metrics=kept.metrics if best else {},
            template_size=len(template),
            lacks_template=not template and steering.kind_of(job.plan) != "sampler",
        )
        return Pull(
            offer, FrozenCenter(kept.center) if best and kept.center is not None else self.freeze(), template, now
        )

    def _start_seeding(self, hello: m.Hello, now: float) -> None:
        try:
            self._values = torch.empty(hello.identity.size(), dtype=getattr(torch, hello.identity.dtype))
        except RuntimeError:
            raise m.ProtocolError("the center has too little memory for this model") from None
        self.members.end_all("the center was seeded again by a worker with more progress")
        self._identity, self._seeded, self._references = hello.identity, 0, WeakValueDictionary()
        self._frozen.clear()  # they keep the old values, which nothing moves any more
        self._origin, self._average = (hello.worker, time.time()), torch.empty(0)
        if hello.resume_info:
            self._job_id, self.version = hello.resume_info.job, hello.resume_info.version
            self._version_at_start = self.version
            self._downtime = max(0.0, hello.resume_info.seconds_away - (now - self._started))
        trained = hello.resume_info.trained if hello.resume_info else m.Totals()
        self.job = Job(hello.plan, trained, self._records, now) if hello.plan else None

    def _outranks_the_seed(self, resume_info: m.ResumeInfo, now: float) -> bool:
        """A newcomer or a long-absent worker may reach an empty center just before those that hold the progress."""
        uptime = now - self._started
        if self._restored or uptime >= self.limits.absence or resume_info.incarnation == self._incarnation:
            return False
        is_far_fresher = resume_info.seconds_away - uptime + self.limits.absence <= self._downtime
        return resume_info.version > self.version and (resume_info.job != self._job_id or is_far_fresher)

    def _has_fallen_behind(self, resume_info: m.ResumeInfo) -> bool:
        """Time in which there was no center does not count: then it is the workers that hold the progress."""
        if resume_info.job != self._job_id:
            return True
        if resume_info.incarnation == self._incarnation:
            return resume_info.seconds_away >= self.limits.absence and self.version > resume_info.version
        moved = self.version > min(resume_info.version, self._version_at_start)
        return resume_info.seconds_away - self._downtime >= self.limits.absence and moved

    def _admit(self, request: m.MemberRequest, now: float) -> Member | m.Rejoin:
        member = self.members.get(request.sender[0])
        if member is None or (member.name, member.instance, member.session) != request.sender:
            return m.Rejoin()
        if member.ended:
            return m.Rejoin(member.ended)
        self.members.hear(member, now)
        if not isinstance(request, m.Report) or request.pulse > member.pulse:
            member.last_pulse = now
        if not isinstance(request, m.Report) or member.is_working(request):
            self._active_at = now
        is_exchanging = isinstance(request, m.Push | m.Seed) or (
            isinstance(request, m.Fetch) and request.source == "center"
        )
        return (self._note_step(member, now) if is_exchanging else None) or member

    def _note_step(self, member: Member, now: float) -> m.Rejoin | None:
        away = now - member.last_step
        if away >= self.limits.absence and self.version > member.version_seen:
            return self._reset(
                member, f"it took no step for {away:.0f} s (--absence, or exchange.absence) while the center moved on"
            )
        member.last_step, member.version_seen = now, self.version
        return None

    def _serve(self, member: Member, request: m.MemberRequest, payload: m.Buffer, now: float) -> m.Reply:
        if isinstance(request, m.Seed):
            return self._seed(member, request, payload)
        if isinstance(request, m.Leave):
            member.ended = "left"
            logger.info("%s left", member.name)
            return m.Ok()
        if isinstance(request, m.Report):
            return self._report(member, request, now)
        if not self.is_seeded:
            raise m.ProtocolError("the center is not seeded yet")
        if isinstance(request, m.Push):
            return self._push(member, request, payload, now)
        if isinstance(request, m.Upload) and self.job:
            self.job.upload(member.name, request, payload, max_bytes=8 * self.limits.max_parameters)
            return m.Ok()
        if isinstance(request, m.UploadTemplate) and self.job:
            self.job.edits += self.job.template.add(member, request, payload)
            return m.Ok()
        if isinstance(request, m.Diverged):
            if self.job:
                for spent in request.spent:
                    self.job.ledger.complete(member.name, *spent)
            member.diverged_at = self.version
            if request.outlier_norm is not None:
                return self._reset(
                    member, f"its update of norm {request.outlier_norm:.3g} was far beyond the recent ones"
                )
            return self._reset(member, "its update was not finite, and was refused")
        raise m.ProtocolError("this center has no job")

    def _seed(self, member: Member, seed: m.Seed, payload: m.Buffer) -> m.Reply:
        if member is not self._seeder or seed.offset < self._seeded:
            return m.Ok()
        if seed.offset > self._seeded:
            raise m.ProtocolError("a chunk was skipped")
        target = self._values[self._span(seed)]
        values, norm = _decode(payload, target)
        if not math.isfinite(norm):
            member.ended = "its weights were not finite"
            raise m.ProtocolError("weights that are not finite cannot seed the center")
        target.copy_(values)
        self._seeded += len(target)
        if self._seeded == len(self._values):
            self._seeder = None
            if self.job:
                self.job.begin()
        return m.Ok()

    def _chunk_header(self, now: float) -> m.Chunk:
        live = self.members.live(now)
        workers, healthy = max(1, len(live)), sum(other.diverged_at < self.version - 4 * len(live) for other in live)
        return m.Chunk(self.version, workers, 0, self._travelled, self._largest_distance, healthy)

    def _reserve(self, member: Member, values: int) -> None:
        if member.referenced_values + values > len(self._values):
            raise m.ProtocolError("a worker must keep to one encoding and one set of fragments")
        member.referenced_values += values

    def _follow(self, member: Member, follow: m.Follow, now: float) -> list[m.Buffer]:
        span, held = self._span(follow), 0.0 if member.held_since is None else now - member.held_since
        if held < min(follow.patience, rounds.MAX_HOLD_SECONDS) and rounds.awaits_others(
            member, self.members, span.stop, len(self._values), now
        ):
            member.held_since = now - held
            return []
        member.held_since = None
        if (key := (span.start, span.stop)) not in member.mirrors:
            self._reserve(member, span.stop - span.start)
            member.mirrors[key] = Mirror()
        kept = self.job.read(follow.peek_at, span) if self.job and follow.peek_at else None
        payload, wire, is_step = member.mirrors[key].answer(follow, self._values[span] if kept is None else kept)
        fields = {
            "wire": wire,
            "is_step": is_step,
            "held": round(held, 3),
            "share": round(member.share, 3),
            "momentum": round(member.momentum, 3),
        }
        return m.encode(msgspec.structs.replace(self._chunk_header(now), **fields), payload)

    def _fetch(self, member: Member, fetch: m.Fetch, now: float) -> list[m.Buffer]:
        span, reply = self._span(fetch), self._chunk_header(now)
        if self.job and (kept := self.job.read(fetch.source, span)) is not None:
            return m.encode(reply, bytes_of(kept))
        chunk = self._values[span]
        if fetch.wire is None:
            return m.encode(reply, bytes_of(chunk))
        if (key := (fetch.wire, span.start, span.stop)) not in member.references:
            self._reserve(member, len(chunk))
            reference = self._references.get(key) or Reference(chunk.clone(), generation=1)
            member.references[key] = self._references[key] = reference
        reference = member.references[key]
        payload = reference.describe(chunk, Codec(fetch.wire), fetch.generation, reply.workers)
        return m.encode(msgspec.structs.replace(reply, generation=reference.generation), payload)

    def _push(self, member: Member, push: m.Push, payload: m.Buffer, now: float) -> m.Reply:
        if push.sequence < member.next_push:
            return m.Ok()  # a retry of what is already in the center
        if push.sequence > member.next_push:
            raise m.ProtocolError("a chunk was skipped")
        target = self._values[span := self._span(push)]
        gap, norm = _decode(payload, target, push.wire)
        if not math.isfinite(norm):
            return self._reset(member, "its update was not finite, and was refused")
        if self.job:
            self.job.note_push(span)
        rate = push.rate
        if push.work:
            member.note_push(span, now)
            part = len(target) / len(self._values)
            momentum = self._shares.weigh(member, self.members, push.work, span.start, part, now)
            if len(self._average) != len(self._values):
                self._average = torch.zeros_like(self._values)
            gap = gap * member.share
            momentum.add_(gap, self._average[span], member.share)
            rate, norm = push.work.beta, math.sqrt(gap.dot(gap))
        for frozen in self._frozen:
            kept = frozen.read(span)
            if member in frozen.finishing:
                rule.move_center_(kept, gap, rate)
                if not push.continues:
                    frozen.finishing.remove(member)
        rule.move_center_(target, gap, rate)
        member.is_mid_update, member.pushed_last = push.continues, now
        member.next_push += 1
        self._travelled += rate * norm
        self._largest_distance = max(self._largest_distance, push.distance)
        if span.stop == len(self._values):
            member.staleness, member.distance = max(0, self.version - push.fetched_version), push.distance
            member.exchanges += 1
            member.pace.note_exchange(now)
            self.version = member.version_seen = self.version + 1
        return m.Ok()

    def _report(self, member: Member, report: m.Report, now: float) -> m.Reply:
        job = self.job if self.is_seeded else None
        if report.number > member.report_number:
            member.report_number, member.pulse = report.number, report.pulse
            member.activity, member.steps_per_second = report.activity, report.steps_per_second
            member.rows_per_step, member.ranks = report.rows_per_step, report.ranks
            member.pace.note_report(report, now)
            if job:  # first, so that an evaluation that outlasted the absence limit still counts
                job.absorb(member.name, report, now)
            has_stepped, member.steps = report.steps > member.steps, report.steps
            member.note_link(report.waits_for_link, now)
            if (has_stepped or report.waits_for_link) and (reset := self._note_step(member, now)):
                return reset
        live = self.members.live(now)
        in_flight = max(MIN_CHUNKS_IN_FLIGHT, 2 * len(self._values) // m.CHUNK_VALUES)
        window = max(1, min(m.MAX_WINDOW, in_flight // max(1, len(live))))
        leases: list[m.Lease] = []
        eval_task, outcome = None, job.outcome if job else None
        if job and self.members.is_live(member, now) and not self.closing:
            # Only now, when someone can take the work over: a lone worker keeps it through any pause.
            job.reclaim(lambda worker, patience: self.members.is_gone(worker, now, patience))
            leases, eval_task = job.work_for(member, report, live, self._values, now)
        rate = min(1e12, sum(other.speed for other in live if other.activity == "training"))
        summary = asdict(outcome) if outcome else None
        reply = m.ReportReply(self._resume_info(), window, rate, leases, eval_task, summary, self.closing)
        if job is None:
            return reply
        return msgspec.structs.replace(
            reply,
            evaluations=job.evaluations_for(report),
            plan=job.plan if report.plan_revision != job.plan.revision else None,
            wants_template=member in live and job.template.is_wanted_of(member, live),
            retires=member.is_retiring and not job.is_owed_by(member.name),
        )

    def _reset(self, member: Member, reason: str) -> m.Rejoin:
        logger.warning("%s restarts from the center: %s", member.name, reason)
        member.ended = reason
        member.resets += 1
        return m.Rejoin(reason)

    def _span(self, request: m.Seed | m.Fetch | m.Follow | m.Push | m.Look) -> slice:
        if request.offset >= len(self._values):
            raise m.ProtocolError(f"the model has no value at offset {request.offset}")
        return slice(request.offset, min(len(self._values), request.offset + request.size))

    def _resume_info(self) -> m.ResumeInfo:
        trained = self.job.ledger.unbroken() if self.job else m.Totals()
        return m.ResumeInfo(self._job_id, self._incarnation, self.version, 0.0, trained)

    def keep_watch(self, now: float) -> None:
        """Announce lost workers, and end a job whose workers are there but get nowhere."""
        self.members.announce_losses(now)
        self.pulls.drop_abandoned(now)
        if not (present := self.members.present(now)):
            self._active_at = now  # workers may come back at any time
        elif self.job and self.is_seeded and (cause := self.job.stall(now, self._active_at, self.limits.stall)):
            states = "; ".join(member.describe_state(now) for member in present[:8])
            self.job.fail(f"the job makes no progress: {cause} (the stall limit). {states}", now)

    def describe(self, now: float) -> dict[str, Any]:
        live = self.members.live(now)
        return {
            "seeded": self.is_seeded,
            "parameters": len(self._values),
            "exchanges": self.version,
            "uptime_seconds": round(now - self._started, 1),
            "live_workers": len(live),
            "snapshot_error": self.orders.snapshot_error,
            "job": self.job.describe(sum(member.pace.rows_per_second for member in live)) if self.job else None,
            "workers": self.members.describe(now),
        }

    def state_dict(self, now: float) -> dict[str, Any] | None:
        """It takes no copy: `center` is the live memory. None until the center is seeded."""
        if self._identity is None or not self.is_seeded:
            return None
        weights = self._identity.weights
        return {
            "center": {name: view for (name, _), view in zip(weights, split(self._values, weights), strict=True)},
            "identity": msgspec.to_builtins(self._identity),
            "job_id": self._job_id,
            "version": self.version,
            "saved_at": time.time(),
            "origin": self._origin,
            "job": self.job.state_dict(now) if self.job else None,
        }

    def load_state_dict(self, state: dict[str, Any], now: float, *, resumes: bool = True) -> None:
        """Unless it `resumes`, the job's records are left as they are."""
        self._identity = admission.from_snapshot(
            state["identity"], state["job"]["plan"]["config"] if state["job"] else ""
        )
        self._values = torch.cat([tensor.flatten() for tensor in state["center"].values()])
        self._job_id, self.version, self._version_at_start = state["job_id"], state["version"], state["version"]
        self._downtime, self._restored = max(0.0, time.time() - state["saved_at"]), True
        self._origin = state.get("origin")
        if state["job"]:
            # When all workers had to share the batch size, it was among the identity's settings.
            plan = {"batch_size": int(self._identity.settings.get("train.batch_size", 1))} | state["job"]["plan"]
            self.job = Job.from_state(state["job"] | {"plan": plan}, self._records, now)
            if resumes:
                self.job.begin()


def _decode(payload: m.Buffer, like: Tensor, wire: Wire | None = None) -> tuple[Tensor, float]:
    """The values and their norm. Refusing one whose squares overflow also keeps the center far from overflow."""
    if len(payload) != (size := Codec(wire).bytes_for(len(like)) if wire else like.nbytes):
        raise m.ProtocolError(f"a chunk has {len(payload)} bytes instead of {size}")
    values = Codec(wire).decode(tensor_of(payload), torch.empty(len(like))) if wire else tensor_of(payload, like.dtype)
    return values, math.sqrt(values.dot(values))
