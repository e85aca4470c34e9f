"""Prompts that share a language model, and those that leave early."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import chat_model
import commands
import schwann

PROMPTS = [chat_model.tokens(3), chat_model.tokens(300), chat_model.tokens(290) + [9, 9]]
SETTINGS = [{}, {"seed": 1, "top_p": 0.9, "outputs": 2}, {"beams": 3}]
SHORT = {"max_tokens": 20, "ignore_eos": True}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("options", [{"prefix_cache": True}, {"prefix_cache": False}, {"cache_tokens": 336}])
def test_a_batch_gives_each_its_solo_answer(llm, settings, options):
    alone = [llm.generate(prompt, **SHORT, **settings) for prompt in PROMPTS]
    assert schwann.LLM(chat_model.FOLDER, threads=1, **options).generate_batch(PROMPTS, **SHORT, **settings) == alone


def test_threads_get_their_solo_answers(llm):
    def answer(request):
        return llm.generate(request[0], **SHORT, **request[1])

    requests = [(prompt, settings) for prompt in PROMPTS for settings in SETTINGS]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(answer, requests * 3)) == list(map(answer, requests)) * 3


def test_a_closed_stream_gives_no_more(llm):
    stream = llm.stream("the", **SHORT)
    next(stream)
    stream.close()
    assert list(stream) == []


def test_a_signal_stops_a_generation():
    commands.script(f"""
import signal, sys, threading, pytest, schwann
llm = schwann.LLM("{chat_model.FOLDER}", threads=1)
before = llm.generate_batch(["the"], max_tokens=5)
# The signal can be sent only once the main thread lets go of the GIL, and the work is too much to ever end.
sys.setswitchinterval(1000)
started = threading.Event()
threading.Thread(target=lambda: started.wait() and signal.raise_signal(signal.SIGINT)).start()
signal.alarm(120)
with pytest.raises(KeyboardInterrupt):
    started.set()
    llm.generate_batch(["the"] * 500, outputs=128, ignore_eos=True)
assert llm.generate_batch(["the"], max_tokens=5) == before
""")


def test_a_forked_child_generates_with_draws_of_its_own():
    commands.script(f"""
import os, signal, schwann
llm, (reader, writer) = schwann.LLM("{chat_model.FOLDER}", threads=2), os.pipe()
draw = lambda: str(llm.generate("the", temperature=5, max_tokens=20, ignore_eos=True).token_ids).encode()
draw()
child = os.fork()
signal.alarm(120)
if not child:
    os._exit(not os.write(writer, draw()))
assert os.waitpid(child, 0)[1] == 0 and os.read(reader, 1000) != draw()
""")


def test_a_child_that_was_forked_in_the_middle_of_a_step_generates():
    commands.script(f"""
import os, signal, threading, schwann
llm = schwann.LLM("{chat_model.FOLDER}", threads=2)
answer = lambda: llm.generate("the", max_tokens=20, ignore_eos=True)
expected, is_busy = answer(), threading.Event()
def keep_busy():
    while True:
        is_busy.set()
        llm.generate_batch(["the"] * 8, ignore_eos=True)
threading.Thread(target=keep_busy, daemon=True).start()
is_busy.wait()
for _ in range(5):
    inherited = llm.stream("the", max_tokens=20, ignore_eos=True)
    child = os.fork()
    if not child:
        signal.alarm(120)
        try:
            list(inherited)
        except schwann.Error as error:
            assert "was forked while another thread" in str(error)
        os._exit(answer() != expected)
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
""")
