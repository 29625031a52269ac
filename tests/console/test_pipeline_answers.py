"""Tests that the console has forms for the tasks on transformers' pipelines, and draws their answers."""

import re

from playwright.sync_api import expect

from tests.checkpoints import photo
from tests.console.pages import button, visit
from tests.stacks import model_pool, resource, save, serving
from tests.tasks.pipeline_checkpoints import tiny_depth_model, tiny_segmenter, tiny_text_model


def test_labels_tokens_masks_and_depth_are_drawn(page, tmp_path):
    folders = {
        "zero-shot-classification": tiny_text_model(tmp_path / "nli", "Bert", "ForSequenceClassification"),
        "fill-mask": tiny_text_model(tmp_path / "masked", "Bert", "ForMaskedLM"),
        "image-segmentation": tiny_segmenter(tmp_path / "segments", "Segformer"),
        "depth-estimation": tiny_depth_model(tmp_path / "depth", "DepthAnything"),
    }
    models = [resource(task, source=f"file://{at}", task=task, pool="shared") for task, at in folders.items()]
    upload = {"name": "cat.jpg", "mimeType": "image/jpeg", "buffer": photo()}
    with serving(save(tmp_path / "models.yaml", model_pool(), *models), preload_torch=True) as stack:
        visit(page, stack)
        button(page, "Try zero-shot-classification").click()
        page.get_by_role("textbox", name="Text", exact=True).fill("the [MASK] sat on a [MASK]")
        page.get_by_label("Candidate labels").fill("cat, dog")
        button(page, "Run").click()
        expect(page.locator("#answer .scores li")).to_have_text([re.compile(r"^(cat|dog)[01]\.\d{3}$")] * 2)

        button(page, "Try fill-mask").click()
        button(page, "Run").click()
        expect(page.locator("#answer .gaps .scores")).to_have_count(2)

        button(page, "Try image-segmentation").click()
        page.locator("input[type=file]:visible").set_input_files(upload)
        button(page, "Run").click()
        segments = stack.post("/models/image-segmentation", content=photo()).json()
        expect(page.locator("#answer .scores li")).to_have_text([each["label"] for each in segments])
        expect(page.locator("#answer .mask")).to_have_count(len(segments))

        button(page, "Try depth-estimation").click()
        button(page, "Run").click()
        expect(page.get_by_alt_text("Depth", exact=True)).to_have_js_property("naturalWidth", 451)
