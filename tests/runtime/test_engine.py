"""The engine, on a program whose next token is a checksum of the cache: any wrong page changes the reply."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tritwise.backends.base import Program
from tritwise.errors import DeviceError, ModelError
from tritwise.runtime.engine import HOST_SHARED_ROWS, Engine
from tritwise.runtime.options import Options
from tritwise.runtime.request import MAX_UNREAD, Request
from tritwise.runtime.stream import Stream, read_all
from tritwise.step import EMPTY, MAX_OUTPUTS, MAX_ROWS, MAX_SLOTS, PAGE_TOKENS, PREVIOUS, Result
from tritwise.text.reader import ReplyReader

VOCABULARY = 1000


def next_token(tokens):
    return zlib.crc32(np.array(tokens, np.int64).tobytes()) % VOCABULARY


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class Checksums(Program):
    def __init__(self, queues, most_pages=10**6):
        self.queues, self.most_pages = queues, most_pages
        self.cache = np.zeros((0, PAGE_TOKENS), np.int64)
        self.sampled, self.steps, self.unread = {}, [], 0
        self.busy = threading.Lock()
        self.during_step = lambda: None

    def reserve(self, pages):
        if pages > self.most_pages:
            raise DeviceError("out of memory")
        self.cache = np.concatenate([self.cache, np.full((pages - len(self.cache), PAGE_TOKENS), -7)])

    def submit(self, step):
        assert self.busy.acquire(blocking=False), "two threads at once"
        try:
            self.during_step()
            result = self.run(step)
        except BaseException:
            self.unread = 0
            raise
        finally:
            self.busy.release()
        self.unread += 1
        assert self.unread <= 1 + self.queues

        def wait():
            self.unread -= 1
            return result

        return wait

    def run(self, step):
        rows = step.rows()
        assert 0 < len(rows.tokens) <= MAX_ROWS and len(rows.outputs) <= MAX_OUTPUTS
        assert len({segment.slot for segment in step.segments} & set(range(MAX_SLOTS))) == len(step.segments)
        self.steps.append(rows)
        pages = {segment.slot: list(segment.pages) for segment in step.segments}
        for token, position, slot in zip(rows.tokens, rows.positions, rows.slots, strict=True):
            page = pages[slot][position // PAGE_TOKENS]
            self.cache[page, position % PAGE_TOKENS] = self.sampled[slot] if token == PREVIOUS else token
        tokens = []
        for row in rows.outputs:
            tokens.append(next_token(self.cache[pages[rows.slots[row]]].ravel()[: rows.positions[row] + 1]))
            if step.samplings:
                self.sampled[rows.slots[row]] = tokens[-1]
        return Result(tokens, np.array(tokens, np.float32)[:, None] if step.logits else None)

    @property
    def rows(self):
        return sum(len(step.tokens) for step in self.steps)


class RecurrentChecksums(Checksums):
    """A state is the list of tokens that it has seen, which must be those in the sequence's pages."""

    def __init__(self, queues, most_pages=10**6, most_states=10**6):
        super().__init__(queues, most_pages)
        self.states, self.most_states = [], most_states

    def reserve_states(self, states):
        if states > self.most_states:
            raise DeviceError("out of memory")
        self.states += [None] * (states - len(self.states))

    def run(self, step):
        result = super().run(step)
        named = [state for each in step.segments for state in {each.state_in, each.state_out}]
        for segment in step.segments:
            held = self.cache[list(segment.pages)].ravel()[: segment.start + len(segment.tokens)].tolist()
            assert ([] if segment.state_in == EMPTY else self.states[segment.state_in]) == held[
                : segment.start
            ]
            assert segment.state_out >= 0 and named.count(segment.state_out) == 1
            self.states[segment.state_out] = held
        return result


def make_engine(queues, recurrent=False, **limits):
    program = (RecurrentChecksums if recurrent else Checksums)(queues, **limits)
    sizes = {"cache_bytes_per_token": 1 << 16, "state_bytes": recurrent << 30}
    return Engine(program, SimpleNamespace(logits=SimpleNamespace(width=VOCABULARY), **sizes))


@pytest.fixture(params=[False, True], ids=["blocking", "queueing"])
def engine(request):
    return make_engine(request.param)


def start(engine, prompt, count, stops=()):
    return Stream(engine, Request(prompt, count, Options(), VOCABULARY, stops), ReplyReader(None))


def run(engine, prompt, count, stops=()):
    return read_all(engine, [start(engine, prompt, count, stops)])[0]


def text(length, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=length).tolist()


def read(engine, stream, count):
    for _ in range(count):
        if not stream.finish_reason:
            engine.wait(stream.request.ready)
            stream.poll()


@pytest.mark.parametrize("length", [1, 63, 64, 65, 512, 513, 1100])
def test_each_position_is_computed_once(engine, length):
    reply = run(engine, text(length), 70)
    assert (reply.tokens, reply.finish_reason) == (continuation(text(length), 70), "length")
    assert engine.program.rows == length + 69


def test_a_queueing_program_is_kept_one_step_ahead():
    engine = make_engine(queues=True)
    run(engine, text(5), 10)
    assert [step.tokens.tolist() for step in engine.program.steps[1:]] == [[PREVIOUS]] * 9


def test_a_stop_token_ends_the_reply_and_is_left_out(engine):
    expected = continuation(text(5), 10)
    reply = run(engine, text(5), 50, stops={expected[6]})
    assert (reply.tokens, reply.finish_reason) == (expected[:6], "stop")


@pytest.mark.parametrize("length", [10, 44, 45, 300])
def test_a_new_turn_computes_only_what_is_new(engine, length):
    history = text(length) + run(engine, text(length), 20).tokens
    reply = run(engine, history + text(7, seed=1), 5)
    assert reply.tokens == continuation(history + text(7, seed=1), 5)
    assert reply.cached_tokens == len(history) - 1


def test_another_conversation_does_not_cost_the_first_its_cache(engine):
    run(engine, text(300), 1)
    run(engine, text(300)[:20] + text(200, seed=1), 1)
    assert run(engine, [*text(300), 1], 1).cached_tokens == 300


def test_a_prefix_that_a_batch_shares_is_computed_once(engine):
    prompts = [text(640) + text(3, seed) for seed in range(1, 9)]
    replies = read_all(engine, [start(engine, prompt, 1) for prompt in prompts])
    assert [reply.tokens for reply in replies] == [continuation(prompt, 1) for prompt in prompts]
    assert engine.program.rows == 640 + 8 * 3


def test_more_prompts_than_slots(engine):
    prompts = [text(1 + seed % 9, seed) for seed in range(300)]
    replies = read_all(engine, (start(engine, prompt, 1 + len(prompt)) for prompt in prompts))
    assert [reply.tokens for reply in replies] == [continuation(p, 1 + len(p)) for p in prompts]
    assert max(len(step.outputs) for step in engine.program.steps) == MAX_SLOTS


def test_a_stream_gets_a_token_from_every_step_of_a_long_prompt():
    engine = make_engine(queues=False)
    stream = start(engine, text(3), 100)
    read(engine, stream, 1)
    run(engine, text(1000, seed=1), 1)
    steps = engine.program.steps[1:]
    assert len(stream.request.output) == len(steps) == 8
    assert max(len(step.tokens) for step in steps) == HOST_SHARED_ROWS


def test_the_cache_grows_with_use_and_not_with_time(engine):
    run(engine, text(10), 10)
    assert engine.cache.capacity <= 4
    for seed in range(100):
        run(engine, text(200, seed), 2)
    assert (engine.cache.capacity - 4) * engine.cache.page_bytes <= 1.3 * engine.cache.idle_bytes


def test_a_dropped_stream_frees_its_slot(engine):
    read(engine, start(engine, text(100), 1000), 3)
    gc.collect()
    engine.program.steps.clear()
    run(engine, text(3, seed=1), 5)
    assert engine.program.rows == 3 + 4


def test_streams_that_nobody_reads_give_way_and_can_go_on(engine):
    idle = [start(engine, [seed], 200) for seed in range(MAX_SLOTS)]
    assert run(engine, text(3), 100).tokens == continuation(text(3), 100)
    assert all(len(stream.request.output) <= MAX_UNREAD + 1 for stream in idle)
    assert read_all(engine, idle[:1])[0].tokens == continuation([0], 200)


@pytest.mark.parametrize("queues", [False, True])
def test_requests_take_turns_when_memory_is_short(queues):
    engine = make_engine(queues, most_pages=5)
    prompts = [text(100, seed) for seed in range(4)]
    replies = read_all(engine, [start(engine, prompt, 150) for prompt in prompts])
    assert [reply.tokens for reply in replies] == [continuation(prompt, 150) for prompt in prompts]
    with pytest.raises(DeviceError, match="out of memory"):
        run(engine, text(300), 50)
    assert run(engine, text(300), 20).tokens == continuation(text(300), 20)


def test_threads_share_steps_and_get_their_own_tokens(engine):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(lambda seed: run(engine, [*text(70, seed % 5), seed], 40), range(32)))
    finally:
        sys.setswitchinterval(interval)
    assert [r.tokens for r in replies] == [continuation([*text(70, s % 5), s], 40) for s in range(32)]
    assert max(len(step.outputs) for step in engine.program.steps) > 1


def at_step(engine, number, action):
    def during_step():
        if len(engine.program.steps) == number:
            engine.program.during_step = lambda: None
            action()

    engine.program.during_step = during_step


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_stops_one_reply_and_harms_no_other(engine, presses):
    handler = signal.getsignal(signal.SIGINT)
    other = start(engine, text(9, seed=1), 30)
    at_step(engine, 5, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(presses)])
    with pytest.raises(KeyboardInterrupt):
        run(engine, text(200), 1000)
    assert len(engine.program.steps) <= 6 and signal.getsignal(signal.SIGINT) is handler
    reply = run(engine, [*text(200), 1], 5)
    assert reply.tokens == continuation([*text(200), 1], 5)
    assert reply.cached_tokens == (200 if presses == 1 else 0)
    assert read_all(engine, [other])[0].tokens == continuation(text(9, seed=1), 30)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_in_the_middle_of_a_step_can_go_on(engine):
    program, within, forked = engine.program, threading.Event(), threading.Event()
    program.during_step = lambda: (within.set(), forked.wait())

    def child():
        program.during_step, program.busy = lambda: None, threading.Lock()
        sys.exit(run(engine, text(200), 5).tokens != continuation(text(200), 5))

    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(run, engine, text(200), 5)
        within.wait()
        (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
        forked.set()
        process.join(120)
    assert process.exitcode == 0 and reply.result().tokens == continuation(text(200), 5)


def test_a_failed_step_fails_its_requests_and_no_later_one(engine):
    def lose_device():
        raise DeviceError("lost")

    other = start(engine, text(9, seed=1), 30)
    at_step(engine, 0, lose_device)
    for stream in start(engine, text(200), 10), other:
        with pytest.raises(DeviceError, match="lost"):
            read_all(engine, [stream])
    assert run(engine, text(200), 5).tokens == continuation(text(200), 5)


def test_logits_that_are_not_finite_are_an_error(engine):
    engine.program.run = lambda step: Result([-1])
    with pytest.raises(ModelError, match="not finite"):
        run(engine, text(3), 5)


def score(engine, tokens, first):
    found = {}
    engine.score(tokens, first, lambda at, logits: found.update(enumerate(logits[:, 0], at)))
    assert found == {at: next_token(tokens[: at + 1]) for at in range(first, len(tokens))}


def test_scoring_while_every_slot_is_taken(engine):
    streams = [start(engine, [seed], 9) for seed in range(MAX_SLOTS)]
    read(engine, streams[0], 2)
    score(engine, text(700), 550)
    assert [r.tokens for r in read_all(engine, streams)] == [continuation([s], 9) for s in range(MAX_SLOTS)]


ACTIONS = st.lists(
    st.tuples(
        st.sampled_from(["start", "start", "follow", "read", "read", "close", "score", "forget"]),
        st.integers(0, 5),
        st.sampled_from([1, 2, 30, 62, 63, 64, 65, 128, 150]),
    ),
    max_size=25,
)


@pytest.mark.parametrize("most_states", [None, 2, 1000])
@given(ACTIONS, st.booleans(), st.sampled_from([7, 12, 1000]), st.booleans())
def test_any_interleaving_gives_each_request_its_own_tokens(
    most_states, actions, queues, most_pages, keep_idle
):
    recurrent = {"recurrent": True, "most_states": most_states} if most_states else {}
    engine = make_engine(queues, most_pages=most_pages, **recurrent)
    engine.cache.idle_bytes *= keep_idle
    started = [(start(engine, [0], 3), [0])]
    for action, which, size in actions:
        stream, prompt = started[-1 - which % len(started)]
        if action in ("start", "follow"):
            prompt = (prompt + stream.reply.tokens)[:200] if action == "follow" else text(size, which % 2)
            started.append((start(engine, [*prompt, which], size, stops=range(10)), [*prompt, which]))
        elif action == "read":
            read(engine, stream, size)
        elif action == "close":
            stream.close()
        elif action == "score":
            score(engine, prompt, min(which, len(prompt) - 1))
        else:
            engine.forget()
    for reply, (stream, prompt) in zip(read_all(engine, [s for s, _ in started]), started, strict=True):
        expected = continuation(prompt, len(reply.tokens) + 1)
        assert reply.tokens == expected[:-1]
        assert reply.finish_reason != "stop" or expected[-1] < 10
        assert reply.finish_reason != "length" or len(prompt + reply.tokens) == stream.request.limit
    score(engine, [1], 0)
    assert engine.cache.pages_in_use == 0
    if recurrent:
        idle = [*engine.cache._free_states, *engine.cache._snapshots.values()]
        assert sorted(idle) == list(range(engine.cache.states))
