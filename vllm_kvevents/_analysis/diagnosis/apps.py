"""Which app each request is of. An app is known by its tag, or else by how its prompts open."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from weakref import WeakSet

from ..._requests.bounded import Latest
from ..._requests.request import Request

OPENING = 96  # tokens. A chat template's own header is shorter
_KIN_OPENING = 32
_MAX_APPS = 4096
_LEAST_CONVERSATIONS = 3  # of an app that stands alone
_MOST_SHARE_OF_FAMILY = 1 / 3  # an app with more is no mere user of its family


@dataclass(slots=True)
class Totals:
    """The sums of some requests."""

    requests: int = 0
    conversations: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0
    repeated_tokens: int = 0

    def add(self, other: "Totals") -> None:
        """Add the other sums to these."""
        self.requests += other.requests
        self.conversations += other.conversations
        self.prompt_tokens += other.prompt_tokens
        self.hit_tokens += other.hit_tokens
        self.repeated_tokens += other.repeated_tokens


@dataclass(eq=False)
class Family:
    """Apps that share some text, although their prompts open differently.

    If each user's own text comes first, every user looks like an app, and the real app is a family.

    Attributes:
        model: the name of the model.
        totals: the sums over all of its apps.
        forgotten: the sums over those apps that there was no room for.
        is_one_app: it is a fault that the shared text does not come first.
        opening: the first tokens of the shared text.
        retrieves: its prompts have text that recurs in ever new combinations.
        unseen_apps: all of its apps, if their openings were cached before the input began. Until
            one opening is seen, the family may be a part of any other. Then this is None.
    """

    model: str | None
    totals: Totals = field(default_factory=Totals)
    forgotten: Totals = field(default_factory=Totals)
    is_one_app: bool = False
    opening: str = field(default="", repr=False)
    retrieves: bool = False
    unseen_apps: "WeakSet[PromptApp] | None" = field(default=None, repr=False)
    tag = None

    @property
    def is_established(self) -> bool:
        """Whether it has had enough conversations to show anything by itself."""
        return self.totals.conversations > _LEAST_CONVERSATIONS


@dataclass(eq=False)
class PromptApp:
    """The requests that have one tag, or whose prompts open alike.

    Attributes:
        id: the `order` of the app's first request.
        model: the name of the model.
        tag: the requests' tag, if they have one.
        family: the apps that this app shares text with.
        kin: those of the family's apps whose first 32 tokens are this app's. Two retrieval apps
            with short system prompts and the same passages are one family, but not kin.
        totals: the sums of its requests.
        opening: the first tokens of its latest prompt, if the input has shown any.
        retrieves: its prompts have text that recurs in ever new combinations.
    """

    id: int
    model: str | None
    tag: str | None
    family: Family
    kin: Family
    totals: Totals = field(default_factory=Totals)
    opening: str = field(default="", repr=False)
    retrieves: bool = False

    def as_users_see_it(self) -> "PromptApp | Family":
        """The app itself, or its family if the app is only one user or one conversation."""
        family = self.family
        is_a_user = self.totals.requests < _MOST_SHARE_OF_FAMILY * family.totals.requests
        is_small = self.totals.conversations < _LEAST_CONVERSATIONS
        return family if is_a_user and (family.is_one_app or is_small) else self


Owner = PromptApp | Family


class Apps:
    """The latest apps, and the sums of their requests."""

    def __init__(self) -> None:
        self._by_key: Latest[Hashable, PromptApp] = Latest()
        self._apps: OrderedDict[PromptApp, None] = OrderedDict()
        self._families: dict[Family, None] = {}  # with forgotten apps
        self._forgotten = Totals()  # of the apps that were alone in their families
        self._header_tokens: Latest[str | None, int] = Latest()  # by model

    def find(self, request: Request) -> PromptApp | None:
        """The app with the request's tag, or with its opening."""
        return self._app_with(_keys_of(request))

    def header_tokens(self, model: str | None) -> int:
        """How many tokens all of a model's prompts open with, as with a chat template's header."""
        return self._header_tokens.get(model, OPENING)

    def note_common_prefix(self, model: str | None, tokens: int) -> None:
        """Two of a model's prompts share only so many tokens, so the header is no longer."""
        if tokens < self.header_tokens(model):
            self._header_tokens.put(model, tokens)

    def new_app(self, request: Request, relative: PromptApp | None) -> PromptApp:
        """An app for a request that fits no other. `relative` is an app with some of its text."""
        alike = self._app_with(_openings_of(request, _KIN_OPENING))
        if alike and self.header_tokens(request.model) < _KIN_OPENING:
            relative = alike
        is_related = relative is not None and relative.tag is None and request.tag is None
        family = relative.family if relative and is_related else Family(request.model)
        kin = alike.kin if alike and alike.family is family else Family(request.model)
        if not is_related and request.tag is None and request.known_tokens:
            family.unseen_apps = WeakSet()
        app = PromptApp(request.order, request.model, request.tag, family, kin)
        if family.unseen_apps is not None:
            family.unseen_apps.add(app)
        return app

    def show_family(self, family: Family, relatives: Iterable[PromptApp]) -> None:
        """One of the family's openings is seen at last. `relatives` have some of that text."""
        apps, family.unseen_apps = family.unseen_apps or (), None
        others = (app.family for app in relatives if app.tag is None and app.family is not family)
        if other := next(others, None):
            other.totals.add(family.totals)
            for app in apps:
                app.family = other

    def add(self, request: Request, app: PromptApp, totals: Totals) -> None:
        """Count a request of an app."""
        keys = _keys_of(request)
        if request.tag is None:
            keys += _openings_of(request, _KIN_OPENING)
        for key in keys:
            self._by_key.put(key, app)
        if shows_opening(request):
            app.opening = request.text[request.hidden_tokens : OPENING]
        app.totals.add(totals)
        app.family.totals.add(totals)
        app.kin.totals.add(totals)
        self._apps[app] = None
        self._apps.move_to_end(app)
        if len(self._apps) > _MAX_APPS:
            self._forget(self._apps.popitem(last=False)[0])

    def totals(self) -> dict[Owner | None, Totals]:
        """The sums of each app as users see it. None stands for apps that there was no room for."""
        parts: list[tuple[Owner | None, Totals]] = [(None, self._forgotten)]
        parts += ((family, family.forgotten) for family in self._families)
        parts += ((app.as_users_see_it(), app.totals) for app in self._apps)
        sums: dict[Owner | None, Totals] = {}
        for owner, totals in parts:
            sums.setdefault(owner, Totals()).add(totals)
        return sums

    def _app_with(self, keys: list[Hashable]) -> PromptApp | None:
        return next(filter(None, map(self._by_key.get, keys)), None)

    def _forget(self, app: PromptApp) -> None:
        family = app.family
        has_room = family in self._families or len(self._families) < _MAX_APPS
        if has_room and family.totals.requests > app.totals.requests:
            self._families[family] = None
            family.forgotten.add(app.totals)
        else:
            self._forgotten.add(app.totals)
        app.totals = Totals()


def shows_opening(request: Request) -> bool:
    """Whether the prompt's start is known, but for a chat template's header that always hits."""
    return request.hidden_tokens <= OPENING - _KIN_OPENING


def _keys_of(request: Request) -> list[Hashable]:
    if request.tag is None:
        return _openings_of(request, OPENING)
    return [(request.model, request.tag)]


def _openings_of(request: Request, tokens: int) -> list[Hashable]:
    """The request's first tokens, and their hash, which is known even if the tokens are not."""
    keys: list[Hashable] = []
    if not request.hidden_tokens and len(request.text) >= tokens:
        keys.append((request.model, tokens, request.text[:tokens]))
    if last_hash := request.chain.at(-(-tokens // request.block_size)):
        keys.append((request.model, tokens, last_hash))
    return keys
