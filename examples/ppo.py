"""PPO on a cart-pole, for several seeds in one program. `Dataset` shuffles and batches each rollout inside it."""

import argparse

import jax
import jax.numpy as jnp
import optax

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run")
args = parser.parse_args()

SEEDS, UPDATES = (2, 20) if args.quick else (8, 60)
CARTS, HORIZON, EPOCHS, BATCH = 16, 64, 4, 256
DISCOUNT, TRACE_DECAY, CLIP = 0.98, 0.9, 0.2


def move(key, carts, actions):
    """Push each cart left or right for 0.02 s. One that drops its pole or leaves the track starts again."""
    position, speed, angle, spin = carts.T
    push = (20.0 * actions - 10 + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
    turn = (9.8 * jnp.sin(angle) - push * jnp.cos(angle)) / (2 / 3 - jnp.cos(angle) ** 2 / 22)
    carts += 0.02 * jnp.stack([speed, push - turn * jnp.cos(angle) / 22, spin, turn], -1)
    fell = (abs(position) > 2.4) | (abs(angle) > 0.21)
    return jnp.where(fell[:, None], new_carts(key), carts), fell


def new_carts(key):
    return jax.random.uniform(key, (CARTS, 4), minval=-0.05, maxval=0.05)


def policy(model, carts):
    """The log-probabilities of the two actions, and the value."""
    outputs = model(carts)
    return jax.nn.log_softmax(outputs[:, :2]), outputs[:, 2]


def chosen(log_p, actions):
    return jnp.take_along_axis(log_p, actions[:, None], 1)[:, 0]


def play(model, carts, key):
    """A rollout with a row for each step of each cart. A fall is rewarded with -1."""

    def act(carts, key):
        action_key, reset_key = jax.random.split(key)
        log_p, value = policy(model, carts)
        action = jax.random.categorical(action_key, log_p)
        after, fell = move(reset_key, carts, action)
        return after, {
            "cart": carts,
            "action": action,
            "log_p": chosen(log_p, action),
            "value": value,
            "fell": fell,
        }

    def look_back(future, step):
        advantage = jnp.where(step["fell"], -1.0, DISCOUNT * future) - step["value"]
        return step["value"] + TRACE_DECAY * advantage, advantage

    carts, steps = jax.lax.scan(act, carts, jax.random.split(key, HORIZON))
    _, steps["advantage"] = jax.lax.scan(look_back, policy(model, carts)[1], steps, reverse=True)
    return carts, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), steps)


def objective(model, batch, *, key, step, training):
    log_p, value = policy(model, batch["cart"])
    ratio = jnp.exp(chosen(log_p, batch["action"]) - batch["log_p"])
    advantage = jax.nn.standardize(batch["advantage"])
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    return optax.squared_error(value, batch["value"] + batch["advantage"]) - gain, model, {}


trainer = jf.Trainer(optax.adam(3e-3), objective=objective)


def learn(state, rollout, key):
    batches = jf.Dataset.from_tensor_slices(rollout).shuffle().batch(BATCH).repeat(EPOCHS)
    return batches.scan(trainer.step, state, seed=key)[0]


def train(seed):
    def update(carry, key):
        (state, carts), (play_key, order_key) = carry, jax.random.split(key)
        carts, rollout = play(state.model, carts, play_key)
        return (learn(state, rollout, order_key), carts), rollout["fell"].sum()

    keys = jax.random.split(jax.random.key(seed), 1 + UPDATES)
    state = trainer.init(jf.models.mlp([4, 32, 32, 3], seed=seed), seed)
    return jax.lax.scan(update, (state, new_carts(keys[0])), keys[1:])[1]


falls = jax.jit(jax.vmap(train))(jnp.arange(SEEDS))
print(f"falls in each rollout of {CARTS * HORIZON} steps, by seed:", falls[:, -5:].mean(1))
print(f"mean of the last five rollouts: {falls[:, -5:].mean():.1f}, of the first: {falls[:, 0].mean():.1f}")
