"""The command line under torchrun, noting what each rank drew and the weights that it ended with."""

import json
import os
import signal
import sys
from pathlib import Path

import fsl_fast
from fsl_cli.main import main
from fsl_fast.methods.metric import MetricMethod

rank, drawn, loss, train = os.environ["RANK"], [], MetricMethod.loss, fsl_fast.train


def noting_loss(self, episodes):
    drawn.append(episodes.classes.tolist())
    if rank == "1" and len(drawn) == 5 and os.environ.get("SIGNAL"):
        for _ in range(2):  # a scheduler's arrives directly, and through torchrun
            os.kill(os.getpid(), getattr(signal, os.environ["SIGNAL"]))
    return loss(self, episodes)


def noting_train(*arguments, **settings):
    model = train(*arguments, **settings)
    weights = {key: value.tolist() for key, value in model.state_dict().items()}
    Path(f"rank{rank}.json").write_text(json.dumps({"drawn": drawn, "weights": weights}))
    return model


MetricMethod.loss, fsl_fast.train = noting_loss, noting_train
main(sys.argv[1:])
