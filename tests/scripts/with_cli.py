from harness import Model, lightning, loader
from schedules import linear


class Configured(Model):
    def __init__(self, total: int):
        super().__init__(linear(total))

    def train_dataloader(self):
        return loader(32, size=3)


if __name__ == "__main__":
    lightning("cli").LightningCLI(Configured)
