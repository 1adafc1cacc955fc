"""What a worker and the center say to each other.

A message is a header frame, `easgd/<version> <JSON>`, and for some kinds a frame of raw values. Every field is
typed and bounded here, so that the center's logic meets only well-formed requests. Nothing is unpickled. The JSON
is an array of the message's kind and its fields, whose names would lengthen the period on a slow link.

A long header, such as one that lists a model's tensors, is deflated and sent in place of the values. So it crosses a
link in segments as they do, and the largest frame does not limit it.
"""

import math
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from easgd import __version__
from easgd.core.fingerprint import Fingerprint
from easgd.core.wire import Wire

VERSION = 5
_EARLIER_RELEASES = dict.fromkeys((1, 2, 3), "0.1.0")
"""By protocol version, for those whose messages do not name their release."""
CHUNK_VALUES = 2**19
"""A model travels in chunks of at most this many values, so that no worker holds the center up for long."""
MAX_FRAME_BYTES = 10 * CHUNK_VALUES
MAX_SEALED_BYTES = MAX_FRAME_BYTES + 64
"""ZeroMQ measures a frame with what CURVE adds to it."""
MAX_HEADER_BYTES = 2**16
MAX_MESSAGE_BYTES = 2**28
"""Of a header before it is deflated. That lists about a million tensors."""
MAX_WINDOW = 4
"""The most whole chunks that one worker has in flight."""
MAX_REQUESTS = 16
"""The most requests, however small."""
MAX_TEMPLATE_BYTES = 2**26
MAX_EXCERPTS = 512
EXCERPT_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
"""For each value, by the type that it is saved in."""
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
_SEGMENT = r"(?!\.\.?(/|\Z))[^/\\\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,255}"
FILE_PATTERN = rf"{_SEGMENT}(/{_SEGMENT}){{0,15}}"
"""Any printable path that stays inside its folder."""

_PREFIX = f"easgd/{VERSION} ".encode()
_DEFLATED = _PREFIX + b"deflated"

Buffer = bytes | memoryview
Frames = Sequence[Buffer]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Positive = Annotated[int, Meta(ge=1, le=2**53)]
ChunkSize = Annotated[int, Meta(ge=1, le=CHUNK_VALUES)]
Amount = Annotated[float, Meta(ge=0)]
Name = Annotated[str, Meta(pattern=rf"\A{NAME_PATTERN}\Z")]
Label = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f]*\Z")]
FileName = Annotated[str, Meta(pattern=rf"\A{FILE_PATTERN}\Z")]
Figures = dict[Label, float]
Settings = dict[Label, Label]
Source = Literal["center", "latest", "candidate", "best"]
"""The first two are the same values, but only fetching the first is a sign of training."""
Trained = Annotated[list[tuple[Count, Count, Count, Count]], Meta(max_length=4096)]
"""For each lease: its ticket, and the batches, steps and samples of it that were trained on."""
Start = Literal["seed", "adopt", "keep"]
"""What a joining worker does: give the center its weights, take the center's, or go on with its own."""
Activity = Literal["training", "evaluating", "waiting"]


class ProtocolError(Exception):
    pass


class Identity(Struct, frozen=True):
    """What all workers of a center must share."""

    weights: Annotated[list[tuple[str, Annotated[list[Count], Meta(max_length=64)]]], Meta(min_length=1)]
    """A tensor's name may be any text, since a `ModuleDict` takes any as a key."""
    dtype: Literal["float32", "float64"]
    data: Label | None = None
    settings: Settings = {}
    rule: Settings = {}
    architecture: dict[str, str] = {}
    constants: dict[str, Fingerprint] = {}
    local: Settings = {}
    """The local step's settings, such as its weight decay. A worker may differ in these, and is warned."""

    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.weights)


class Plan(Struct, frozen=True):
    """A job's budget and schedule, set by its first worker. Sizes are in batches."""

    budget: Positive
    per_epoch: Positive
    evaluate_every: Positive
    metric: Label
    maximize: bool
    patience: Positive | None
    settings: Settings
    """Those that later workers take from the job, as JSON values by key."""
    config: str
    untrained_loss: Amount | None = None
    """Roughly, as a measure by which a center is ruined."""
    has_lazy_order: bool = False
    """A job that the first release began shuffles its data another way."""
    batch_size: Positive = 1
    """The rows in one of the job's batches. A worker cuts what it is leased into batches of its own size."""
    revision: Count = 0
    """Counts the changes that the job's owner has made."""
    batches_per_step: Amount = 0.0
    batches_per_token: Amount = 0.0
    has_epochs: bool = True
    """With these the center works out a new budget. Zero stands for a unit that the job does not count."""


class Totals(Struct):
    batches: Count = 0
    steps: Count = 0
    samples: Count = 0


class ResumeInfo(Struct, frozen=True):
    """What a returning worker last knew. It decides whose weights are newer, and can rebuild a lost center."""

    job: Name
    incarnation: Name
    version: Count
    seconds_away: Amount = 0.0
    trained: Totals = msgspec.field(default_factory=Totals)
    """Up to the first batch that is not yet in the center."""


class Lease(Struct, frozen=True):
    """A lease on the batches from `start` up to `stop`."""

    ticket: Count
    start: Count
    stop: Count
    position: Count
    """Where the job's schedule stands at this lease's first batch."""


class EvalTask(Struct, frozen=True):
    """Work that needs a model, which the center lacks: validate `candidate`, or test and export `best`."""

    ticket: Count
    source: Source
    batches: Count = 0
    """How many the job had trained on when the `candidate` was taken."""


class Evaluation(Struct, frozen=True):
    """Of the center, once the job had trained on that many batches."""

    batches: Count
    worker: Name
    metrics: Figures


class Signature(Struct, frozen=True):
    """A peer that speaks another version of the protocol looks for this field by its name."""

    release: Label = __version__


class Request(Struct, tag=True, frozen=True, array_like=True):
    pass


class Hello(Request, frozen=True):
    worker: Name
    instance: Name
    """Tells a restarted worker from its former self."""
    session: Count
    """Counts this instance's joins."""
    identity: Identity
    plan: Plan | None = None
    resume_info: ResumeInfo | None = None
    offers_template: bool = False
    signature: Signature = Signature()


class StatusRequest(Request, frozen=True):
    pass


class Order(Request, frozen=True):
    """From the job's owner. It is carried out once for each `id`."""

    id: Name
    action: Literal["set", "retire", "finish"]
    settings: Settings = {}
    worker: Label = ""


class PullStart(Request, frozen=True):
    """Freeze the center for the requests with this `id`."""

    id: Name
    best: bool = False


class PullPart(Request, frozen=True):
    id: Name
    of: Literal["center", "template"]
    number: Annotated[int, Meta(ge=0, le=2**32)]
    """A part is `CHUNK_VALUES` of the center's values, or of the template's bytes."""


class PullAlive(Request, frozen=True):
    """On a slow link one part takes long, so this tells the center that the pull is still there."""

    id: Name


class PullEnd(Request, frozen=True):
    id: Name


class Look(Request, frozen=True):
    """A part of the center, for one who has not joined. Only the first request needs to bring the identity."""

    offset: Count
    size: ChunkSize = CHUNK_VALUES
    identity: Identity | None = None


class MemberRequest(Request, frozen=True):
    sender: tuple[Name, Name, Count]
    """Worker, instance and session, as in its `Hello`."""


class Seed(MemberRequest, frozen=True):
    offset: Count
    size: ChunkSize = CHUNK_VALUES


class Fetch(MemberRequest, frozen=True):
    source: Source
    offset: Count
    wire: Wire | None = None
    generation: Count = 0
    """Of the reference that the worker holds for this chunk in that encoding."""
    size: ChunkSize = CHUNK_VALUES
    """Fewer come if the model ends first."""


class Follow(MemberRequest, frozen=True):
    """Bring the worker's copy of a chunk closer to the center; see `mirror.py`."""

    offset: Count
    size: ChunkSize
    generation: Count
    """How many times this session has asked that before."""
    wire: Wire | None = None
    digest: Label | None = None
    """The first time: of what the worker holds already."""
    patience: Amount = 0.0
    """For how many seconds the center may hold it back, so that the reply has the other workers' updates too."""
    peek_at: Source | None = None
    """Ask for that instead, and leave the copy as it is."""


class Work(Struct, frozen=True, array_like=True):
    """Under the streaming rule the center weighs an update, since it knows what the other workers do."""

    steps: Amount
    beta: Annotated[float, Meta(gt=0, lt=2)]
    momentum: Annotated[float, Meta(ge=0, le=2)] | None
    """None leaves it to the center."""
    age: Count = 0
    """All the steps that this worker has taken."""
    lead_steps: Amount = 0.0
    parameters: Count | None = None
    """So many of the center's first values are parameters, and the rest statistics. None is all."""
    frozen: Count = 0
    """The model's other parameters."""
    takes_gain: bool = False
    """This worker multiplies its learning rate by the gain. If not, the center adds that length as momentum."""
    period: Amount = 0.0
    """In steps. It is longer than `steps` if this update was cut short."""


class Push(MemberRequest, frozen=True):
    """center += rate * payload, once for each `sequence`, which counts a session's chunks. `work` replaces `rate`."""

    sequence: Count
    offset: Count
    rate: Annotated[float, Meta(gt=0, le=1)]
    fetched_version: Count
    distance: Amount
    """Over the whole model, from each fragment's latest gap."""
    wire: Wire | None = None
    size: ChunkSize = CHUNK_VALUES
    work: Work | None = None
    continues: bool = False
    """More chunks of the same update follow."""
    then: tuple[Count, ChunkSize, Count, Wire | None, Label | None, Amount] | None = None
    """A `Follow`, from its offset to its patience. The center answers that in place of `Ok`."""

    def joined_with(self, follow: Follow) -> "Push":
        then = follow.offset, follow.size, follow.generation, follow.wire, follow.digest, follow.patience
        return msgspec.structs.replace(self, then=then)

    @property
    def follow(self) -> Follow | None:
        return Follow(self.sender, *self.then) if self.then else None


class Diverged(MemberRequest, frozen=True):
    """Sent instead of an update that is not finite, or is ruinous beside the weights."""

    spent: Trained = []
    """Not handed out again, since the cause may be in it. The all-reduce loses such steps too."""
    outlier_norm: Amount | None = None


class Report(MemberRequest, frozen=True):
    """A heartbeat, which also carries the job's business. Repeating one changes nothing."""

    number: Count
    pulse: Count
    """Rises while the training thread is alive."""
    steps: Count = 0
    steps_per_second: Amount = 0.0
    activity: Activity = "training"
    want: Count = 0
    newest_ticket: Count = 0
    done: Trained = []
    """Leases that were trained on, and then followed by an exchange."""
    points: Annotated[list[tuple[Count, Figures]], Meta(max_length=256)] = []
    evaluation: tuple[Count, Figures] | None = None
    waits_for_link: bool = False
    """Since the last report, training has stood still for a transfer. That is neither absence nor slowness."""
    rows_per_step: Positive = 1
    ranks: Positive = 1
    """More than one in an island."""
    evaluations_from: Count | None = None
    """Asks for the job's evaluations, from that many batches on."""
    ends_job: bool = False
    """Stop early, with the last evaluation and the export."""
    plan_revision: Count = 0
    waited: Amount = 0.0
    """All the seconds in which its training has stood still, for its link or for data."""
    link_bytes_per_second: Count = 0

    @property
    def rows_in_a_step(self) -> int:
        """A loop with no sampler does not count its rows, but each of an island's ranks has a batch of its own."""
        return max(self.rows_per_step, self.ranks)


class Excerpt(Struct, frozen=True, array_like=True):
    """Some of the best center's values, as a file holds them."""

    start: Count
    size: ChunkSize
    dtype: Annotated[str, Meta(pattern=rf"\A({'|'.join(EXCERPT_BYTES)})\Z")]


class Upload(MemberRequest, frozen=True):
    ticket: Count
    name: FileName
    offset: Count
    excerpts: Annotated[list[Excerpt], Meta(max_length=MAX_EXCERPTS)] = []
    """They stand in for the payload, and have at most `CHUNK_VALUES` together."""
    digest: Label | None = None
    """Of the bytes that the excerpts stand for."""


class UploadTemplate(MemberRequest, frozen=True):
    offset: Count
    size: Annotated[int, Meta(ge=0, le=MAX_TEMPLATE_BYTES)]
    """Of all of it. Zero says that the job's export cannot be made into a template."""


class Leave(MemberRequest, frozen=True):
    pass


class Reply(Struct, tag=True, frozen=True, array_like=True):
    pass


class Ok(Reply, frozen=True):
    pass


class Uploaded(Reply, frozen=True):
    is_intact: bool
    """If not, the excerpts gave other bytes than the worker's, and it must send those. Processors may cast unalike."""


class Refused(Reply, frozen=True):
    reason: str
    signature: Signature = Signature()


class Rejected(Reply, frozen=True):
    """The owner asked for something that makes no sense for this job. Nothing has changed."""

    reason: str


class Pending(Reply, frozen=True):
    """To the owner: ask again in a moment."""

    reason: str


class Done(Reply, frozen=True):
    text: str


class Offer(Reply, frozen=True):
    """The center that is frozen for a pull."""

    weights: list[tuple[str, list[Count]]]
    dtype: Literal["float32", "float64"]
    exchanges: Count
    step: Count | None = None
    metrics: dict[str, float | None] = {}
    template_size: Count = 0
    lacks_template: bool = False
    """The job is of a kind that should have one."""
    keeps_best: bool = True
    """If not, the last center that was evaluated stands for the best."""


class Busy(Reply, frozen=True):
    """Another worker is seeding the center. To a `Look`, also that none has begun to."""

    seeded: Count = 0
    """The values that have arrived so far."""
    is_seeding: bool = True


class Rejoin(Reply, frozen=True):
    """The center does not know this session. With a reason it was ended, and the worker's weights are unfit."""

    reason: str | None = None


class Reorder(Reply, frozen=True):
    """The job has the same tensors in this order. Ask again in it."""

    names: list[str]


class Origin(Struct, frozen=True):
    worker: Name
    """The one that seeded the center."""
    seconds_ago: Amount


class Welcome(Reply, frozen=True):
    start: Start
    resume_info: ResumeInfo
    plan: Plan | None
    workers: Count = 1
    origin: Origin | None = None
    warning: str | None = None


class Chunk(Reply, frozen=True):
    version: Count
    workers: Positive
    generation: Count = 0
    healthy_workers: Count = 0
    """The live ones that have not lately diverged."""
    wire: Wire | None = None
    is_step: bool = False
    """To a `Follow`: the payload's encoding, and whether it is added to the worker's copy or replaces it."""
    held: Amount = 0.0
    share: Amount = 0.0
    absence: Amount = 0.0
    """Of this worker's last update; see `rules.arrivals.History`."""
    step_length: Amount = 1.0
    gain: Annotated[float, Meta(ge=1)] | None = None
    """See `core.step_length.Length`."""


class ReportReply(Reply, frozen=True):
    resume_info: ResumeInfo
    window: Annotated[int, Meta(ge=1, le=MAX_WINDOW)]
    samples_per_second: Amount = 0.0
    leases: list[Lease] = []
    eval_task: EvalTask | None = None
    summary: dict[str, Any] | None = None
    """The job has ended."""
    closing: bool = False
    """The job that hosts this center is stopping."""
    evaluations: list[Evaluation] = []
    plan: Plan | None = None
    """The job's, if the worker has another revision."""
    wants_template: bool = False
    retires: bool = False
    """The owner has asked this worker to leave, and it owes the job nothing more."""
    final_choice: Count = 0
    """Above 0 once the best center is the final one. It changes if the job is extended and ends again."""


class Status(Reply, frozen=True):
    status: dict[str, Any]


PullRequest = PullStart | PullPart | PullAlive | PullEnd
_OfAMember = Seed | Fetch | Follow | Push | Diverged | Report | Upload | UploadTemplate | Leave
AnyRequest = Hello | StatusRequest | Look | Order | PullRequest | _OfAMember
_ToTheOwner = Status | Rejected | Pending | Done | Offer
AnyReply = Ok | Uploaded | Refused | Busy | Rejoin | Reorder | Welcome | Chunk | ReportReply | _ToTheOwner
T = TypeVar("T")

_encoder = msgspec.json.Encoder()
_requests: msgspec.json.Decoder[AnyRequest] = msgspec.json.Decoder(AnyRequest)
_replies: msgspec.json.Decoder[AnyReply] = msgspec.json.Decoder(AnyReply)


def encode(message: Request | Reply, payload: Buffer = b"") -> list[Buffer]:
    text = _encoder.encode(message)
    if len(payload):
        return [_PREFIX + text, payload]
    if len(text) > MAX_MESSAGE_BYTES:
        raise ProtocolError(
            f"the names of the tensors and the settings take {len(text):,} bytes; the limit is {MAX_MESSAGE_BYTES:,}"
        )
    return [_PREFIX + text] if len(text) <= MAX_HEADER_BYTES else [_DEFLATED, zlib.compress(text, level=1)]


def decode_request(frames: Frames) -> tuple[AnyRequest, Buffer]:
    return _decode(frames, _requests, "the center", "the worker")


def decode_reply(frames: Frames) -> tuple[AnyReply, Buffer]:
    return _decode(frames, _replies, "this worker", "the center")


def _decode(frames: Frames, decoder: msgspec.json.Decoder[T], here: str, there: str) -> tuple[T, Buffer]:
    if len(frames) not in (1, 2):
        raise ProtocolError("a message is one or two frames")
    header = bytes(frames[0])
    if not header.startswith(_PREFIX):
        raise ProtocolError(_describe_stranger(header, here, there))
    payload = frames[1] if len(frames) == 2 else b""
    if len(header) > MAX_FRAME_BYTES or (header != _DEFLATED and len(payload) > MAX_FRAME_BYTES):
        raise ProtocolError(f"a frame is at most {MAX_FRAME_BYTES} bytes")
    try:
        if header == _DEFLATED:  # one that is too long is cut short, and so is malformed
            return decoder.decode(zlib.decompressobj().decompress(payload, MAX_MESSAGE_BYTES)), b""
        return decoder.decode(header[len(_PREFIX) :]), payload
    except (msgspec.DecodeError, UnicodeError, RecursionError, zlib.error) as error:
        raise ProtocolError(f"{there} sent a malformed message: {str(error)[:200]!r}") from None


def _describe_stranger(header: bytes, here: str, there: str) -> str:
    if not (other := re.match(rb"easgd/(\d{1,9}) ", header)):
        return f"{there} sent something that is not an easgd message"
    named = re.search(rb'"release":"([\w.+-]{1,32})"', header)
    release = named[1].decode() if named else _EARLIER_RELEASES.get(int(other[1]), "a later release")
    return (
        f"the protocol version is {VERSION} in {here} but {int(other[1])} in {there}; "
        f"install the same release of easgd on both, since {here} has {__version__} and {there} has {release}"
    )


def finite(figures: Mapping[str, float]) -> dict[str, float]:
    """The figures that JSON can carry, under names that a terminal can show."""
    return {escaped(name): float(value) for name, value in figures.items() if math.isfinite(value)}


def escaped(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
