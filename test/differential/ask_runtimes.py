"""Blocks under the event loops and pools that servers use."""

import asyncio
import contextvars
import gc
import importlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import torch
import trio
from blocks import BLOCKS, in_thread
from findings import outcome, promised


def import_loops():
    """Once, and not in every fork."""
    for loop in ("asyncio", "trio"):
        importlib.import_module(f"anyio._backends._{loop}")
    BLOCKS["stance"][1]()


async def _new_thread(function):
    return in_thread(function)


def _runtime(name):
    """An event loop for anyio, and a way to call a function in a worker from it."""
    pool = ThreadPoolExecutor(1)

    def in_pool(*call):
        return asyncio.wrap_future(pool.submit(*call))

    return {
        "anyio_asyncio": ("asyncio", anyio.to_thread.run_sync),
        "anyio_trio": ("trio", anyio.to_thread.run_sync),
        "trio": ("trio", trio.to_thread.run_sync),
        "to_thread": ("asyncio", asyncio.to_thread),
        "executor": ("asyncio", in_pool),
        "executor_in_context": (
            "asyncio",
            lambda function: in_pool(contextvars.copy_context().run, function),
        ),
        "thread": ("asyncio", _new_thread),
    }[name]


class _Server:
    """Each request is a task, and its worker must see what the request sees."""

    def __init__(self, kind, in_worker):
        self.kind, self.in_worker, self.found = kind, in_worker, {}
        self.block, self.applies = BLOCKS[kind]

    async def call(self, label):
        caller = self.applies()
        self.found[f"{self.kind} block, {label}, caller"] = caller
        self.found[f"{self.kind} block, {label}, worker"] = promised(
            await self.in_worker(self.applies), caller
        )

    async def request(self, label, in_block):
        async def handle():
            if in_block:
                with self.block():
                    await self.call(label)
            else:
                await self.call(label)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(handle)

    async def in_turn(self, first):
        for number, in_block in enumerate([first, not first, True, True, False]):
            await self.request(f"request {number}", in_block)

    async def beside_open_block(self, starts_worker):
        """Another task holds a block, as a slow request or a server's lifespan does."""
        opened, done = anyio.Event(), anyio.Event()

        async def hold():
            with self.block():
                if starts_worker:
                    await self.call("the holder")
                opened.set()
                await done.wait()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(hold)
            await opened.wait()
            await self.request("first request", False)
            await self.request("second request", False)
            done.set()
        await self.request("afterwards", False)

    async def block_first(self):
        await self.in_turn(True)

    async def block_later(self):
        await self.in_turn(False)

    async def overlapping(self):
        await self.beside_open_block(True)

    async def lifespan(self):
        await self.beside_open_block(False)

    async def lifespan_after_a_request(self):
        await self.request("early request", False)
        await self.beside_open_block(False)

    async def around_requests(self):
        with self.block():
            await self.request("first request", False)
            await self.request("second request", False)
        await self.request("afterwards", False)


def serve(runtime, story, kind):
    loop, in_worker = _runtime(runtime)
    server = _Server(kind, in_worker)
    anyio.run(getattr(server, story), backend=loop)
    return {f"{story}: {aspect}": found for aspect, found in server.found.items()}


def assignments():
    """Wherever the main thread assigns, a later worker has what the main thread has."""
    config, found = torch._dynamo.config, {}

    def read():
        return config.cache_size_limit

    def assign(value):
        config.cache_size_limit = value

    async def assign_in_task(value):
        assign(value)

    ways = {
        "in asyncio.run": lambda value: asyncio.run(assign_in_task(value)),
        "in trio.run": lambda value: trio.run(assign_in_task, value),
        "in a copied context": lambda v: contextvars.copy_context().run(assign, v),
        "plainly": assign,
        "plainly again": assign,
        "in asyncio.run again": lambda value: asyncio.run(assign_in_task(value)),
    }
    with ThreadPoolExecutor(1) as old_pool:
        for value, (way, run) in enumerate(ways.items(), 100):
            old_pool.submit(read).result()
            run(value)
            found[f"assigned {way}, caller"] = read()
            for worker, seen in {
                "new thread": in_thread(read),
                "old pool": old_pool.submit(read).result(),
            }.items():
                found[f"assigned {way}, {worker}"] = promised(seen, read())
    return found


def chain(kind, link):
    """Each step starts the next inside its own block. Ended blocks must not be kept."""
    block, counts, ended = BLOCKS[kind][0], [], queue.Queue()
    loop, pool, steps = asyncio.new_event_loop(), ThreadPoolExecutor(1), 200

    async def as_task(number):
        step(number)

    def after_this_thread(number):
        previous = threading.current_thread()
        threading.Thread(target=lambda: (previous.join(), step(number))).start()

    follow = {
        "callback": lambda number: loop.call_soon(step, number),
        "task": lambda number: loop.create_task(as_task(number)),
        "executor": lambda number: pool.submit(step, number),
        "thread": after_this_thread,
    }[link]

    def step(number):
        if number in (steps, 2 * steps):
            gc.collect()
            counts.append(len(gc.get_objects()))
        if number == 2 * steps:
            loop.call_soon_threadsafe(loop.stop)
            return ended.put(None)
        with block():
            follow(number + 1)

    if link in ("callback", "task"):
        loop.call_soon(step, 0)
        loop.run_forever()
    else:
        threading.Thread(target=step, args=(0,)).start()
    ended.get()
    return (counts[1] - counts[0]) / steps


def given_objects(kind):
    """Threads and executors that are used inside a block stay as their owners made them."""
    (block, applies), found = BLOCKS[kind], {}

    def attributes(thread):
        return sorted(vars(thread))

    class Subclass(threading.Thread):
        def run(self):
            found["a thread's attributes as it runs"] = attributes(self)

    def own_run():
        found["a run that was assigned"] = assigned.run is own_run

    with block():
        plain, subclass, assigned = threading.Thread(), Subclass(), threading.Thread()
        assigned.run = own_run
        for thread in (plain, subclass, assigned):
            thread.start()
            thread.join()
        found["a thread's attributes afterwards"] = attributes(plain)
        found["a run that was assigned, afterwards"] = assigned.run is own_run
        before = attributes(plain)
        found["a second start"] = [outcome(plain.start), attributes(plain) == before]
        for name in ("Pool", "InterpreterPool", "ProcessPool"):
            with type(name, (ThreadPoolExecutor,), {})(1, initializer=int) as pool:
                found[f"work in a {name}"] = promised(
                    pool.submit(applies).result(), True
                )
                found[f"the attributes of a {name}"] = attributes(pool)
                found[f"keywords for a {name}"] = list(
                    pool.submit(dict, fn=1, self=2).result()
                )
    return {f"{kind} block: {aspect}": value for aspect, value in found.items()}
