"""Send a call of `nnx.jit` by a shortcut if one fits it, and otherwise through the bridge."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from flax import nnx

from safetrain._compile.cache import CACHE
from safetrain._compile.call import Miss
from safetrain._compile.dispatch import Dispatcher
from safetrain._compile.function_state import FunctionState
from safetrain._compile.lookup import outline_of
from safetrain._compile.specialization import Specialization
from safetrain._compile.weak_trees import StaticObjects, WeakTrees, may_be_garbage
from safetrain._jax.intercept import untransformed
from safetrain._jax.settings import jit_is_disabled
from safetrain._models.form import holds_nnx
from safetrain._nnx.bridge import Bridge, BridgedCall, Survey
from safetrain._nnx.reader import Reader
from safetrain._nnx.shortcut import NoShortcut, ObservedCall, Shortcut
from safetrain._types import Args, Function, Kwargs, PyTree

_MOST_GRAPHS = 1024
# Reentrant, because a collection can run `_forget` on a thread that holds the lock.
_lock = threading.RLock()


class StaticModule(Exception):
    """A static argument holds a module or a Variable, which only Flax knows what to do with."""


class _Graph:
    """The calls whose arguments have one structure and equal static values.

    Attributes:
        shortcuts: By the outline of the leaves.
    """

    def __init__(self, reader: Reader, statics: Sequence[object], dispatcher: Dispatcher) -> None:
        self.reader, self.dispatcher = reader, dispatcher
        self.statics = WeakTrees(statics, StaticObjects(tuple(statics)))
        self.shortcuts: dict[Hashable, Shortcut] = {}

    def has(self, statics: Sequence[object]) -> bool:
        try:
            return statics == self.statics.get()
        except Exception:  # The stored values have died, or an `==` compares arrays.
            return False

    def read(self, arguments: object) -> list[object] | None:
        objects = self.reader.read(arguments)
        return objects if objects is not None and self.has(self.reader.statics(objects)) else None

    def shortcut_for(self, leaves: Sequence[object]) -> Shortcut:
        """The likeliest shortcut. Its program checks the leaves, as it checks those of any call."""
        known = self.shortcuts.copy()
        found = known.get(outline_of(leaves)) if len(known) != 1 else known.popitem()[1]
        if found is None or tuple(map(type, leaves)) != found.kinds:
            raise Miss
        return found

    def learn(self, call: BridgedCall, observed: ObservedCall) -> None:
        """Add a shortcut for calls like this one, if a shortcut can repeat it."""
        specialization = self.dispatcher.look_up(*call.pytrees)
        if specialization is not None:
            with contextlib.suppress(NoShortcut):
                shortcut = Shortcut(self.reader, specialization, observed, self.statics.objects)
                self.shortcuts[outline_of(call.inputs)] = shortcut


class GraphDispatcher:
    """A `Dispatcher` for each structure of the arguments, with the same methods.

    A `Reader` chooses the dispatcher, and that still compares the arguments as JAX does. So a wrong
    choice would cost a trace, and nothing else.
    """

    def __init__(self, bridge: Bridge, state: FunctionState, weak_statics: bool = False) -> None:
        self._bridge, self._state = bridge, state
        self._new_dispatcher = functools.partial(Dispatcher, state, weak_statics)
        # With one dispatcher for all graphs, only JAX's comparison says when to trace.
        self._only = self._new_dispatcher() if state.policy.retraces_like_jax else None
        self._graphs: tuple[_Graph, ...] = ()  # The latest is first.
        self._unreadable: dict[Hashable, Dispatcher] = {}  # By the types of the arguments.
        CACHE.also_clear(self)

    def clear(self) -> None:
        self._graphs, self._unreadable = (), {}
        self._state.clear()
        if self._only is not None:
            self._only.clear()

    def specializations(self) -> list[Specialization]:
        dispatchers = *(graph.dispatcher for graph in self._graphs), *self._unreadable.values()
        return [each for one in dict.fromkeys(dispatchers) for each in one.specializations()]

    def bind(self, fn: Function) -> Function:
        def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
            if jit_is_disabled():
                return self._bridge.as_upstream(fn)(*args, **kwargs)
            graph, objects = self._find((args, kwargs))
            if graph is not None and graph.shortcuts and untransformed():
                with contextlib.suppress(Miss):
                    leaves = graph.reader.leaves(objects)
                    shortcut = graph.shortcut_for(leaves)
                    if self._bridge.updates_graph:
                        with nnx.update_context(self):  # `nnx.cached_partial` insists on a context.
                            pass
                    self._state.recompiles.repeated_calls += 1
                    return shortcut(objects, leaves)
            return self._call_slowly(fn, args, kwargs, graph, objects)

        return call

    def trace(self, fn: Function, args: Args, kwargs: Kwargs) -> Any:
        call, _ = self._prepare(fn, (args, kwargs), self._find((args, kwargs))[0])
        return call.through(self._bridge.wrapper.trace, args, kwargs)

    def _find(self, arguments: object) -> tuple[_Graph | None, list[object]]:
        """The graph that `arguments` have, and the objects in them."""
        read: dict[Reader, tuple[list[object], Sequence[object]] | None] = {}
        graphs = self._graphs
        for graph in graphs:
            reader = graph.reader
            if reader not in read:
                objects = reader.read(arguments)
                read[reader] = None if objects is None else (objects, reader.statics(objects))
            if (found := read[reader]) is not None and graph.has(found[1]):
                if graph is not graphs[0]:
                    self._make_latest(graph)
                return graph, found[0]
        return None, []

    def _call_slowly(
        self, fn: Function, args: Args, kwargs: Kwargs, graph: _Graph | None, before: list[object]
    ) -> PyTree:
        call, added = self._prepare(fn, (args, kwargs), graph)
        result = call.through(self._bridge.wrapper, args, kwargs)
        graph, before = added.pop() if added else (graph, before)
        if graph is not None:
            _give_back_statics(graph.reader, before)
            if untransformed() and (after := graph.read((args, kwargs))):
                graph.learn(call, ObservedCall(before, after, call.inputs, call.outputs, result))
        return result

    def _prepare(
        self, fn: Function, arguments: tuple[Args, Kwargs], graph: _Graph | None
    ) -> tuple[BridgedCall, list[tuple[_Graph, list[object]]]]:
        """The call, and a list. If the call finds a new graph, it adds `(graph, objects)` there."""
        added: list[tuple[_Graph, list[object]]] = []
        kinds = *map(type, arguments[0]), *((k, type(v)) for k, v in arguments[1].items())
        if known := graph.dispatcher if graph else self._unreadable.get(kinds):
            return BridgedCall(self._bridge, fn, known, None), added
        statics = getattr(fn, "static_arguments", None)
        if statics and holds_nnx(statics.named):
            raise StaticModule
        may_be_garbage(graph.statics.objects for graph in self._graphs)
        dispatcher = self._only or self._new_dispatcher()

        def on_survey(found: Survey | None) -> None:
            # The function saw a copy of the arguments. The reader must fit the originals too.
            new = found and _Graph(self._shared_reader(found[0]), found[1], dispatcher)
            if new and (before := new.read(arguments)):
                added.append((new, before))
                new.statics.on_death = functools.partial(
                    _forget, weakref.ref(self), weakref.ref(new)
                )
                self._make_latest(new)
            else:
                self._unreadable[kinds] = dispatcher

        return BridgedCall(self._bridge, fn, dispatcher, on_survey), added

    def _shared_reader(self, reader: Reader) -> Reader:
        """Graphs that differ only in static values share a reader, so that a call reads once."""
        readers = {graph.reader for graph in self._graphs}
        return next((each for each in readers if each.plan == reader.plan), reader)

    def _make_latest(self, graph: _Graph) -> None:
        with _lock:
            self._graphs = (graph, *(x for x in self._graphs if x is not graph))[:_MOST_GRAPHS]


def _give_back_statics(reader: Reader, before: list[object]) -> None:
    """Flax gives a module the static values of the module that it traced, which are equal.

    Two models would then share a list or a config, and a change to one would change both.
    """
    for place, (module, name) in reader.holders.items():
        if name is not None:
            attributes, own = vars(before[module]), before[place]
            now = attributes.get(name, own)
            if now is not own and type(now) is type(own) and not nnx.has_data((own, now)):
                with contextlib.suppress(TypeError, ValueError):  # A record of arrays has no `==`.
                    attributes[name] = own if own == now else now


def _forget(owner: Callable[[], GraphDispatcher | None], dead: Callable[[], _Graph | None]) -> None:
    with _lock:
        if (dispatcher := owner()) is not None:
            dispatcher._graphs = tuple(x for x in dispatcher._graphs if x is not dead())
