import threading

import torch


tracing, resume = threading.Event(), threading.Event()


class Model(torch.nn.Linear):
    def forward(self, x):
        tracing.set()
        resume.wait(120)
        return super().forward(x)


model = Model(2, 2)
thread = threading.Thread(target=torch.export.export, args=(model, (torch.ones(2),)))
thread.start()
tracing.wait()
saved = model.state_dict()["weight"]
resume.set()
thread.join()
assert type(saved) is torch.Tensor, f"state_dict() gave a {type(saved).__name__}"
