"""The center as a state machine: a request and the time go in, a reply comes out. It has no socket and no thread."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import msgspec
import torch

from easgd.core.manifest import split
from easgd.core.step_length import Length
from easgd.protocol import messages as m
from easgd.reporting import gains
from easgd.rules.pacing import MAX_HOLD_SECONDS, awaits_others
from easgd.rules.streaming import ADAPTIVE
from easgd.server import admission, steering
from easgd.server.frozen import FrozenCenter
from easgd.server.job import Job, Records
from easgd.server.lineage import Lineage
from easgd.server.members import Limits, Member, Members
from easgd.server.orders import Orders
from easgd.server.pulls import Pull, Pulls
from easgd.server.weights import NotFiniteError, Weights
from easgd.util.memory import bytes_of

logger = logging.getLogger("easgd")

# Chunks in flight are shared among the workers, up to two copies of the model or this many.
MIN_CHUNKS_IN_FLIGHT = 16
RETRY_SECONDS = 0.005
"""After this long, a front end brings a request again that the center has held back."""
NOT_FINITE = "its update was not finite, and was refused"


class Center:
    def __init__(self, limits: Limits, records: Records, now: float, wall: Callable[[], float]) -> None:
        """`wall` gives the date, which only snapshots and messages to the user need."""
        self.limits = limits
        self.members = Members(limits)
        self.orders = Orders(self.members)
        self.pulls = Pulls(self._begin_pull)
        self.weights = Weights(torch.empty(0))
        self.job: Job | None = None
        self.closing = False
        self.version = 0
        """Counts the workers' exchanges, each when its last chunk of the model is applied."""
        self._records = records
        self._wall = wall
        self._lineage = Lineage(now, limits.absence)
        self._lineage.job = limits.job_id or self._lineage.job
        self._identity: m.Identity | None = None
        self._seeder: Member | None = None
        self._active_at = now
        """When any worker last trained, evaluated or transferred."""

    @property
    def is_seeded(self) -> bool:
        return self._identity is not None and self._seeder is None

    def freeze(self) -> FrozenCenter:
        """It is kept as it is for as long as the caller holds it, and gets the rest of any update that is half in."""
        return self.weights.freeze(member for member in self.members if not member.ended)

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
        reply = self._serve(member, request, payload, now)
        if isinstance(request, m.Push) and isinstance(reply, m.Ok) and (follow := request.follow):
            return self._follow(member, follow, now)  # if that is held back, the push comes again as a repeat
        return m.encode(reply)

    def _hello(self, hello: m.Hello, now: float) -> m.Reply:
        known = self.members.get(hello.worker)
        past = hello.resume_info
        if known and known.instance == hello.instance and known.session >= hello.session:
            return known.welcome or m.Busy()  # a retry, or a late copy from a connection that was given up
        if self._seeder and self._seeder.name != hello.worker and self.members.is_live(self._seeder, now):
            return m.Busy(self.weights.seeded)
        if refusal := self._refusal(hello, known, now):
            logger.warning("Refused %s: %s", hello.worker, m.escaped(refusal))
            return m.Refused(m.escaped(refusal))
        seeds = not self.is_seeded or bool(past and self._lineage.is_outranked_by(past, self.version, now))
        warning = None
        if seeds:
            self._start_seeding(hello, now)
        elif self._identity:
            if names := admission.other_order(hello.identity, self._identity):
                return m.Reorder(names)
            warning = admission.warning_for(hello.identity, self._identity)
            self._identity = admission.completed(self._identity, hello.identity)
        history = self.weights.arrivals.history_from(now)
        member = Member.joining((hello.worker, hello.instance, hello.session), history, self.version, now)
        member.offers_template = hello.offers_template
        self.members.add(member, now)
        self._seeder = member if seeds else None
        self._active_at = now
        workers = len(self.members.live(now))
        if self.job:
            self.job.reclaim(lambda worker, _: worker == hello.worker)
            self.job.peak_workers = max(self.job.peak_workers, workers)
        logger.info("%s %s", hello.worker, "seeds the center" if seeds else "is back" if past else "joined")
        is_behind = past is None or self._lineage.is_ahead_of(past, self.version)
        start: m.Start = "seed" if seeds else "adopt" if is_behind else "keep"
        seeded = self._lineage.origin
        origin = seeded and m.Origin(seeded[0], max(0.0, self._wall() - seeded[1]))
        plan = self.job.plan if self.job else None
        member.welcome = m.Welcome(start, self._resume_info(), plan, workers, origin, warning)
        return member.welcome

    def _refusal(self, hello: m.Hello, known: Member | None, now: float) -> str | None:
        live = self.members.live(now)
        limits = self.limits
        # One that has never reported may be only the late `Hello` of this worker's former process.
        is_taken = known and known in live and known.instance != hello.instance and known.report.number >= 0
        if is_taken and hello.session > 1:
            return f"another worker has joined as {hello.worker}; give each worker its own id"
        if known not in live and len(live) >= limits.max_workers:
            return f"the center has its limit of {limits.max_workers} workers (--max-workers)"
        if not 0 < (size := hello.identity.size()) <= limits.max_parameters:
            return f"the model has {size:,} values; the limit is {limits.max_parameters:,} (--max-parameters)"
        if limits.job_id and hello.resume_info and hello.resume_info.job != self._lineage.job:
            return "it resumes from a checkpoint of another job; give each job's checkpoints a folder of their own"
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
            return m.encode(m.Busy(self.weights.seeded, is_seeding=self._seeder is not None))
        if look.identity and (difference := admission.model_difference(look.identity, self._identity)):
            return m.encode(m.Refused(m.escaped(difference)))
        if look.identity and (names := admission.other_order(look.identity, self._identity)):
            return m.encode(m.Reorder(names))
        return m.encode(m.Chunk(self.version, 1), bytes_of(self.weights.values[self.weights.span(look)]))

    def _begin_pull(self, best: bool, now: float) -> Pull | m.Reply:
        if self._seeder and self.members.is_live(self._seeder, now):
            return m.Pending("the first worker is sending its weights")
        if self._identity is None or not self.is_seeded:
            return m.Rejected("the center has no model yet; it gets one from its first worker")
        offer = m.Offer(self._identity.weights, self._identity.dtype, self.version)
        job = self.job
        if best and (job is None or job.scores.best.center is None):
            return m.Rejected("no center has been evaluated yet, so there is no best one; leave out --best")
        if job is None:
            return Pull(offer, self.freeze(), b"", now)
        if job.template.is_expected(self.members.live(now)):
            return m.Pending("a worker has yet to send the export's other files")
        template = job.template.whole or b""
        kept = job.scores.best
        offer = msgspec.structs.replace(
            offer,
            step=kept.step if best else job.ledger.totals.steps,
            metrics=kept.metrics if best else {},
            keeps_best=bool(job.plan.metric),
            template_size=len(template),
            lacks_template=not template and steering.kind_of(job.plan) != "sampler",
        )
        center = FrozenCenter(kept.center) if best and kept.center is not None else self.freeze()
        return Pull(offer, center, template, now)

    def _start_seeding(self, hello: m.Hello, now: float) -> None:
        try:
            self.weights = Weights(torch.empty(hello.identity.size(), dtype=getattr(torch, hello.identity.dtype)))
        except RuntimeError:
            raise m.ProtocolError("the center has too little memory for this model") from None
        self.members.end_all("the center was seeded again by a worker with more progress")
        self._identity = hello.identity
        self._lineage.origin = hello.worker, self._wall()
        if past := hello.resume_info:
            self._lineage.continue_from(past, now)
            self.version = past.version
        if past and past.version:
            logger.warning(
                "This is no new job: %s brings the weights and the progress of an earlier one, with %s exchange(s). "
                "For a new job, give the center and every worker a new folder.",
                hello.worker,
                f"{past.version:,}",
            )
        self.job = Job(hello.plan, past.trained if past else m.Totals(), self._records, now) if hello.plan else None

    def _admit(self, request: m.MemberRequest, now: float) -> Member | m.Rejoin:
        member = self.members.get(request.sender[0])
        if member is None or member.report.sender != request.sender:
            return m.Rejoin()
        if member.ended:
            return m.Rejoin(member.ended)
        report = request if isinstance(request, m.Report) else None
        self.members.hear(member, now, has_pulse=report is None or report.pulse > member.report.pulse)
        if report is None or member.is_working(report):
            self._active_at = now
        is_exchanging = isinstance(request, m.Push | m.Seed) or (
            isinstance(request, m.Fetch) and request.source == "center"
        )
        if is_exchanging and (reason := self.members.note_step(member, self.version, now)):
            return self._reset(member, reason)
        return member

    def _serve(self, member: Member, request: m.MemberRequest, payload: m.Buffer, now: float) -> m.Reply:
        if isinstance(request, m.Seed):
            return self._seed(member, request, payload, now)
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
            return m.Uploaded(self.job.upload(member.name, request, payload, max_bytes=8 * self.limits.max_parameters))
        if isinstance(request, m.UploadTemplate) and self.job:
            self.job.edits += self.job.template.add(member, request, payload)
            return m.Ok()
        if isinstance(request, m.Diverged):
            if self.job:
                for spent in request.spent:
                    self.job.ledger.complete(member.name, *spent)
            member.record.diverged_at = self.version
            if (norm := request.outlier_norm) is not None:
                return self._reset(member, f"its update of norm {norm:.3g} was ruinous beside the weights")
            return self._reset(member, NOT_FINITE)
        raise m.ProtocolError("this center has no job")

    def _seed(self, member: Member, seed: m.Seed, payload: m.Buffer, now: float) -> m.Reply:
        if member is not self._seeder:
            return m.Ok()
        try:
            self.weights.seed(seed, payload)
        except NotFiniteError:
            member.ended = "its weights were not finite"
            raise m.ProtocolError("weights that are not finite cannot seed the center") from None
        if self.weights.seeded == len(self.weights):
            self._seeder = None
            if self.job:
                self.job.copy_seconds = now - member.history.joined.time
                self.job.begin()
        return m.Ok()

    def _chunk_header(self, now: float, **fields: Any) -> m.Chunk:
        live = self.members.live(now)
        healthy = sum(other.record.diverged_at < self.version - 4 * len(live) for other in live)
        return m.Chunk(self.version, max(1, len(live)), 0, healthy, **fields)

    def _follow(self, member: Member, follow: m.Follow, now: float) -> list[m.Buffer]:
        weights = self.weights
        span = weights.span(follow)
        in_job = (other for other in self.members if not other.ended)
        is_early = follow.patience and awaits_others(member, in_job, span.stop, len(weights), now)
        if is_early and weights.downloads.hold(member, min(follow.patience, MAX_HOLD_SECONDS), now):
            return []
        kept = self.job.read(follow.peek_at, span) if self.job and follow.peek_at else None
        answer = weights.downloads.follow(member, follow, weights.values[span] if kept is None else kept)
        length = weights.arrivals.length or Length()
        header = self._chunk_header(
            now,
            wire=answer.wire,
            is_step=answer.is_step,
            held=round(weights.downloads.release(member, now), 3),
            share=round(member.history.share, 3),
            absence=round(member.history.absence, 2),
            step_length=round(length.total, 2),
            gain=length.gain and round(length.gain, 2),
        )
        return m.encode(header, answer.payload)

    def _fetch(self, member: Member, fetch: m.Fetch, now: float) -> list[m.Buffer]:
        span = self.weights.span(fetch)
        header = self._chunk_header(now)
        if self.job and (kept := self.job.read(fetch.source, span)) is not None:
            return m.encode(header, bytes_of(kept))
        chunk = self.weights.values[span]
        if fetch.wire is None:
            return m.encode(header, bytes_of(chunk))
        payload, generation = self.weights.downloads.fetch(member, fetch, chunk, header.workers)
        return m.encode(msgspec.structs.replace(header, generation=generation), payload)

    def _push(self, member: Member, push: m.Push, payload: m.Buffer, now: float) -> m.Reply:
        assert self._identity
        self.weights.arrivals.is_adaptive = ADAPTIVE.items() <= self._identity.rule.items()
        try:
            is_new = self.weights.push(member, list(self.members), push, payload, now)
        except NotFiniteError:
            return self._reset(member, NOT_FINITE)
        if is_new and self.weights.span(push).stop == len(self.weights):
            record = member.record
            record.staleness = max(0, self.version - push.fetched_version)
            record.distance = push.distance
            record.exchanges += 1
            record.throughput.note_exchange(now)
            self.version += 1
            self.members.note_step(member, self.version, now)
        return m.Ok()

    def _report(self, member: Member, report: m.Report, now: float) -> m.Reply:
        job = self.job if self.is_seeded else None
        if report.number > member.report.number:
            is_active = report.steps > member.report.steps or report.waits_for_link
            self.members.note_report(member, report, now)
            rows = member.record.throughput.note_report(report, now)
            if job:  # first, so that an evaluation that outlasted the absence limit still counts
                job.absorb(member.name, report, now)
                live = self.members.live(now)
                job.note_rows(member.name, rows, live, self.weights.arrivals.length, self._signs(live, now))
            reason = self.members.note_step(member, self.version, now) if is_active else None
            if reason and not (job and job.training_is_over()):
                return self._reset(member, reason)
        live = self.members.live(now)
        in_flight = max(MIN_CHUNKS_IN_FLIGHT, 2 * len(self.weights) // m.CHUNK_VALUES)
        window = max(1, min(m.MAX_WINDOW, in_flight // max(1, len(live))))
        leases: list[m.Lease] = []
        eval_task = None
        outcome = job.outcome if job else None
        if job and member in live and not self.closing:
            # Only now, when someone can take the work over: a lone worker keeps it through any pause.
            job.reclaim(lambda worker, patience: self.members.is_gone(worker, now, patience))
            leases, eval_task = job.work_for(member, report, live, self.weights.freeze, now)
        rate = min(1e12, sum(other.speed for other in live if other.report.activity == "training"))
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
            final_choice=job.final_choice,
        )

    def _reset(self, member: Member, reason: str) -> m.Rejoin:
        logger.warning("%s restarts from the center: %s", member.name, reason)
        member.ended = reason
        member.record.resets += 1
        return m.Rejoin(reason)

    def _resume_info(self) -> m.ResumeInfo:
        trained = self.job.ledger.unbroken() if self.job else m.Totals()
        return m.ResumeInfo(self._lineage.job, self._lineage.incarnation, self.version, 0.0, trained)

    def keep_watch(self, now: float) -> None:
        """Announce lost workers, and end a job whose workers are there but get nowhere."""
        self.members.announce_losses(now)
        self.weights.downloads.drop_mirrors_except(self.members.expected(now))
        self.pulls.drop_abandoned(now)
        if self.job:
            self.job.export.retry(now, self.limits.disk_patience)
        if not (present := self.members.present(now)):
            self._active_at = now  # workers may come back at any time
        elif self.job and self.is_seeded and (cause := self.job.stall(now, self._active_at, self.limits.stall)):
            states = "; ".join(member.describe_state(now) for member in present[:8])
            self.job.fail(f"the job makes no progress: {cause} (the stall limit). {states}", now)

    def describe(self, now: float) -> dict[str, Any]:
        live = self.members.live(now)
        speeds = [member.record.throughput.rows_per_second for member in live]
        return {
            "seeded": self.is_seeded,
            "parameters": len(self.weights),
            "exchanges": self.version,
            "uptime_seconds": round(now - self._lineage.started, 1),
            "live_workers": len(live),
            "throughput_over_fastest": gains.throughput_over_fastest(speeds),
            **gains.figures_of(self.weights.arrivals.length),
            "advice": self._signs(live, now).advice(),
            "snapshot_error": self.orders.snapshot_error,
            "job": self.job.describe(sum(speeds)) if self.job else None,
            "workers": self.members.describe(now),
        }

    def _signs(self, live: list[Member], now: float) -> gains.Signs:
        sending = [member for member in live if member.history.turns > 1 and member.history.is_sending(now)]
        if len(sending) < 2:
            return gains.Signs()
        fastest = max(sending, key=lambda member: member.speed)
        length = self.weights.arrivals.length
        gain = length.gain if length and fastest.history.age >= gains.SETTLED_STEPS else None
        signs = gains.Signs(fastest.history.period * fastest.steps_per_second, gain)
        if job := self.job:
            speeds = [member.speed for member in sending]
            return signs._replace(
                copying=gains.costly_copying(job.copy_seconds, job.plan.budget * job.plan.batch_size, speeds)
            )
        return signs

    def state_dict(self, now: float) -> dict[str, Any] | None:
        """It takes no copy: `center` is the live memory. None until the center is seeded."""
        if self._identity is None or not self.is_seeded:
            return None
        manifest = self._identity.weights
        views = split(self.weights.values, manifest)
        return {
            "center": {name: view for (name, _), view in zip(manifest, views, strict=True)},
            "identity": msgspec.to_builtins(self._identity),
            "job_id": self._lineage.job,
            "version": self.version,
            "saved_at": self._wall(),
            "origin": self._lineage.origin,
            "job": self.job.state_dict(now) if self.job else None,
        }

    def load_state_dict(self, state: dict[str, Any], now: float, *, resumes: bool = True) -> None:
        """Unless it `resumes`, the job's records are left as they are."""
        config = state["job"]["plan"]["config"] if state["job"] else ""
        self._identity = admission.from_snapshot(state["identity"], config)
        values = torch.cat([tensor.flatten() for tensor in state["center"].values()])
        self.weights = Weights(values, seeded=len(values))
        self.version = state["version"]
        self._lineage = Lineage(
            self._lineage.started,
            self.limits.absence,
            job=state["job_id"],
            first_version=self.version,
            downtime=max(0.0, self._wall() - state["saved_at"]),
            is_from_snapshot=True,
            origin=state.get("origin"),
        )
        if state["job"]:
            # When all workers had to share the batch size, it was among the identity's settings.
            plan = {"batch_size": int(self._identity.settings.get("train.batch_size", 1))} | state["job"]["plan"]
            self.job = Job.from_state(state["job"] | {"plan": plan}, self._records, now)
            if resumes:
                self.job.begin()
