"""Minimize a parabola, with a config from Hydra."""

import hydra


@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    weight = 0.0
    for _ in range(config.steps):
        weight -= config.lr * 2 * (weight - 3)
    loss = (weight - 3) ** 2
    print(f"loss={loss:.4g}")
    return loss


if __name__ == "__main__":
    main()
