"""Build a small data set and filter it."""

from datasets import Dataset

data = Dataset.from_dict({"text": ["a", "bb", "ccc"], "label": [0, 1, 1]})
data = data.map(lambda row: {"length": len(row["text"])}).filter(lambda row: row["label"] == 1)
assert data["length"] == [2, 3], data["length"]
print("ok")
