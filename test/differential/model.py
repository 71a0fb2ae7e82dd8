"""
A model of "state follows the work": which settings each part of a program must see.

A block applies to its thread, and while it is open to the work that is handed on inside
it. Of the open blocks that cover a key, the latest wins. An assignment inside such a
block lasts until the block ends, and any other is for the whole process.

From 2.12 config belongs to a contextvars Context, as on stock: a task starts with a copy,
and an assignment stays in its context, though the main thread's also reaches threads
with no value of their own. So one in a thread or a pool outlasts a block that was only
handed on to it. What such a worker has assigned also reaches the backward passes, threads
and pool calls that it starts afterwards. Stances keep the first rule.

A read gives a set, since in a few corners the rule allows either of two values. One is a
call through asyncio.to_thread: it may also see the blocks that its caller's thread opens
while it runs, as that caller does.
"""

from dataclasses import dataclass, field, replace

STANCE = "stance"


@dataclass(eq=False)
class Block:
    number: int
    key: str
    open: bool = True


@dataclass(eq=False)
class View:
    """A block, as one context sees it."""

    block: Block
    values: set
    handed_on: bool = False  # From another thread.
    afterwards: str = "lost"  # Or "kept", by a task, or "either".


@dataclass(eq=False)
class Actor:
    kind: str  # main, task, thread, old_pool, new_pool or to_thread.
    shared: list  # Views under the first rule. Tasks have the main thread's list.
    own: list = field(default_factory=list)  # Views of its context.
    assigned: dict = field(default_factory=dict)  # In its context.
    # Keys that it has assigned itself, and not an earlier call in the same worker.
    assigned_now: set = field(default_factory=set)
    opened: list = field(default_factory=list)
    unsure: set = field(default_factory=set)  # Blocks in `shared` that it need not see.

    @property
    def on_main_thread(self):
        return self.kind in ("main", "task")


def _with_assignments_of(worker, views):
    """Each is like a block that never ends, and is older than all others."""
    inherited = {view.block for view in worker.own if view.handed_on}
    views = [
        view
        for view in views
        if not (view.block in inherited and view.block.key in worker.assigned_now)
    ]
    for key, value in worker.assigned.items():
        if key in worker.assigned_now:
            views.append(View(Block(0, key), {value}, True))
        elif worker.kind != "to_thread":  # By an earlier call in the same pool.
            is_sure = all(block.key != key for block in inherited)
            afterwards = "lost" if is_sure else "either"
            views.append(View(Block(0, key, is_sure), {value}, True, afterwards))
    return views


class Model:
    def __init__(self, defaults, contexts):
        self.contexts = contexts
        self.defaults = defaults
        self.everywhere = {key: {value} for key, value in defaults.items()}
        self.actors = {"main": Actor("main", [])}
        self.workers = {
            "old_pool": {},
            "new_pool": {},
        }  # Their contexts outlast a call.

    def _by_context(self, key):
        return self.contexts and key != STANCE

    def _views(self, actor, key):
        """Those that may decide the value, the latest first."""
        views = actor.own if self._by_context(key) else actor.shared
        return [
            view
            for view in sorted(views, key=lambda view: -view.block.number)
            if view.block.key == key and (view.block.open or view.afterwards != "lost")
        ]

    def read(self, name, key):
        actor, allowed = self.actors[name], set()
        for view in self._views(actor, key):
            if view.handed_on and key in actor.assigned_now:
                continue
            allowed |= view.values
            if view.block in actor.unsure:
                continue
            if view.block.open or view.afterwards == "kept":
                return allowed
        if key in actor.assigned:
            allowed.add(actor.assigned[key])
            # What an earlier call assigned need not come back when a block ends.
            yielded = any(v.handed_on and v.block.key == key for v in actor.own)
            if key in actor.assigned_now or not yielded:
                return allowed
        if self._by_context(key) and actor.on_main_thread:
            return allowed | {self.defaults[key]}
        return allowed | self.everywhere[key]

    def open(self, name, number, key, value):
        actor, block = self.actors[name], Block(number, key)
        views = actor.own if self._by_context(key) else actor.shared
        views.append(View(block, {value}))
        actor.opened.append(block)
        if actor.on_main_thread and views is actor.shared:
            for call in (a for a in self.actors.values() if a.kind == "to_thread"):
                call.shared.append(views[-1])
                call.unsure.add(block)

    def close(self, name, block):
        self.actors[name].opened.remove(block)
        block.open = False

    def can_assign(self, name, key):
        actor = self.actors[name]
        return not any(
            view.afterwards == "either" or view.block in actor.unsure
            for view in self._views(actor, key)[:1]
        )

    def assign(self, name, key, value):
        actor = self.actors[name]
        view = next(iter(self._views(actor, key)), None)
        if view and not view.handed_on:
            view.values = {value}
            # Threads in that block may get it too, and all may if it has ended.
            for other in (v for a in self.actors.values() for v in a.own):
                if other.handed_on and other.block is view.block:
                    other.values = other.values | {value}
            if not view.block.open:
                self.everywhere[key] |= {value}
        elif not self._by_context(key):
            self.everywhere[key] = {value}
        else:
            actor.assigned[key] = value
            actor.assigned_now.add(key)
            if actor.kind == "main":
                self.everywhere[key] = {value}
            elif actor.kind == "task":
                self.everywhere[key] |= {value}

    def start(self, parent_name, name, kind):
        parent = self.actors[parent_name]
        if kind == "task":
            own = [
                replace(view, afterwards="kept")
                for view in parent.own
                if view.block.open or view.afterwards == "kept"
            ]
            self.actors[name] = Actor(kind, parent.shared, own, dict(parent.assigned))
            return
        # to_thread is both an executor's call and a copy of the context.
        own = [
            View(view.block, view.values, True, "lost" if plain else "either")
            for view in parent.own
            if view.block.open or view.afterwards != "lost"
            for plain in [kind != "to_thread" and view.afterwards == "lost"]
        ]
        if not parent.on_main_thread:
            own = _with_assignments_of(parent, own)
        assigned = dict(parent.assigned) if kind == "to_thread" else {}
        assigned = self.workers.get(kind, assigned)
        self.actors[name] = Actor(kind, list(parent.shared), own, assigned)
        self.actors[name].unsure = set(parent.unsure)

    def end(self, name):
        del self.actors[name]
