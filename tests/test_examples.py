"""Each example works when it is served and called as its own first lines say."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import manual
from tests.authoring.declared import events, streaming, told
from tests.checkpoints import photo
from tests.reader import reading_on_a_laptop
from tests.servers import free_port
from tests.stacks import Client, refusal, serving

EXAMPLES = Path(__file__).parents[1] / "examples"


def search(example, stack, *arguments):
    command = [
        sys.executable,
        EXAMPLES / example / "search.py",
        *arguments,
        "--url",
        str(stack.base_url).rstrip("/"),
    ]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return [line.partition(" ")[2] for line in lines]


def test_pictures_are_found_by_words(tmp_path):
    pictures = [tmp_path / f"{name}.jpg" for name in ("coffee", "chelsea", "rocket")]
    for each in pictures:
        each.write_bytes(photo(each.stem))
    with serving(EXAMPLES / "picture-search", preload_torch=True) as stack:
        stack.wait_until_loaded("siglip")
        best = [search("picture-search", stack, words, *pictures)[0] for words in ("a cat", "a rocket")]
    assert best == list(map(str, pictures[1:]))


def test_the_reranker_puts_the_answer_before_what_only_sounds_like_the_question():
    question, passages = (
        "How long should I boil an egg for a soft yolk?",
        EXAMPLES / "embed-then-rerank/passages.txt",
    )
    with serving(EXAMPLES / "embed-then-rerank", preload_torch=True) as stack:
        found = search("embed-then-rerank", stack, question, passages)
    assert len(found) == 3 and found[0].startswith("A soft yolk takes six minutes")


def test_the_guide_to_fine_tunes_leads_from_training_to_two_adapters_on_one_base(tmp_path):
    port = free_port()
    with reading_on_a_laptop(tmp_path, port) as reader, Client(port) as client:
        reader.follow(manual.page("docs/finetunes.md", "From training to serving"))
        topics = client.answer(["I lost my password", "The parcel is late"], "topic")
        (moods,) = client.answer("This is terrible", "mood")
        (base,) = client.get("/status").json()["pools"][0]["bases"]
    assert [each[0]["label"] for each in topics] == ["account", "delivery"]
    assert [each["label"] for each in moods] == ["angry", "happy"]
    assert base["saved_bytes"] > 0.98 * base["memory_bytes"]


def test_a_scikit_learn_model_is_served_from_a_config_map():
    with serving(EXAMPLES / "iris") as stack:
        answers = stack.answer([[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]], "iris")
        wrong = refusal(stack.ask([[1, 2, 3]], "iris"))
    assert [each["species"] for each in answers] == ["setosa", "virginica"]
    assert answers[0]["probability"] == pytest.approx(0.98, abs=0.02)
    assert wrong == (
        422,
        "invalid_input",
        "inputs[0]: the input 'measurements' has shape [3], but must be [4]",
    )


def test_eight_streams_of_a_language_model_each_get_the_text_that_transformers_gives(callers):
    import transformers

    prompts = {f"Once upon a time{', long ago' * count}": 4 + 2 * count for count in range(7)} | {
        "日本語の": 12
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    network = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def expected(prompt):
        given = tokenizer(prompt, return_tensors="pt")
        tokens = network.generate(**given, max_new_tokens=prompts[prompt], do_sample=False)[0]
        return tokenizer.decode(tokens[given.input_ids.shape[1] :], skip_special_tokens=True)

    def streamed(prompt):
        body = {"text_input": prompt, "parameters": {"max_tokens": prompts[prompt]}}
        with stack.stream("POST", "/v2/models/storyteller/generate_stream", json=body) as response:
            return "".join(data["text_output"] for _, data in events(response))

    with serving(EXAMPLES / "storyteller", preload_torch=True) as stack:
        stack.wait_until_loaded("storyteller")
        found = list(callers.map(streamed, prompts))
        with streaming(stack, "Once upon a time", "storyteller") as stream:
            text, end = told(stream)
    assert found == list(map(expected, prompts))
    assert (text.startswith(found[0]), end) == (True, ("end", None))
