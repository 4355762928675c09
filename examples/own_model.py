"""Pack a live torch module and Datasets from Python:  python examples/own_model.py bundle/"""

import sys

from torch.utils.data import TensorDataset

import builder
from builder.commands.demo import digits, train_classifier
from sdk import Guard

train, holdout, (test_images, _) = digits()  # stands in for your data
model = train_classifier(*train)  # stands in for your model, which never saw the holdout

summary = builder.pack(
    model,  # give mean= and std= if it expects normalised input
    train=TensorDataset(*train),
    holdout=TensorDataset(*holdout),
    out=sys.argv[1],
    effort="quick",
)
print(summary)
print(Guard.load(sys.argv[1]).check(test_images))
