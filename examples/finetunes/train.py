"""Trains two small LoRA adapters of MiniLM on made-up sentences, and saves them beside this file.

python examples/finetunes/train.py
batchyard serve examples/finetunes
curl localhost:8000/models/topic -d '{"inputs": "You billed my card twice"}'
"""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

BASE = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = {
    "topic": {
        "billing": [
            "I was charged twice this month",
            "Please send me the invoice",
            "When will I get my refund?",
            "My payment was declined",
        ],
        "delivery": [
            "My parcel has not arrived",
            "Where is my order now?",
            "The courier left the box at the wrong door",
            "How long does shipping take?",
        ],
        "account": [
            "I forgot my password",
            "I cannot log in",
            "How do I change my email address?",
            "Please delete my profile",
        ],
    },
    "mood": {
        "happy": [
            "Thank you, that was wonderful",
            "I love this shop",
            "Great service, as always",
            "It works perfectly, and I am delighted",
        ],
        "angry": [
            "This is unacceptable",
            "I hate this shop",
            "Terrible service, as always",
            "It broke again, and I am furious",
        ],
    },
}


def train(sentences_by_label, folder):
    labels = dict(enumerate(sentences_by_label))
    texts = [text for label in labels.values() for text in sentences_by_label[label]]
    targets = torch.tensor([id for id, label in labels.items() for _ in sentences_by_label[label]])
    batch = AutoTokenizer.from_pretrained(BASE)(texts, padding=True, return_tensors="pt")

    base = AutoModelForSequenceClassification.from_pretrained(BASE, id2label=labels)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"]))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=5e-3)
    model.train()
    for _ in range(30):
        model(**batch, labels=targets).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model.save_pretrained(folder)
    base.config.save_pretrained(folder)  # PEFT does not save the labels' names, and config.json holds them.


torch.manual_seed(0)
for name, sentences_by_label in SENTENCES.items():
    train(sentences_by_label, Path(__file__).parent / "adapters" / name)
    print(f"Saved {name}, with the labels {', '.join(sentences_by_label)}")
