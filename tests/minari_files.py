"""Small datasets, written by Minari itself."""

import gymnasium
import h5py
import minari
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage


def write_dataset(folder, observation_space, action_space, episodes, env_id=None, storage="hdf5"):
    """An episode is a dict of observations, actions, rewards, terminations and truncations."""
    folder.mkdir(parents=True, exist_ok=True)
    spec = gymnasium.spec(env_id) if env_id else None
    files = MinariStorage.new(
        folder.resolve() / "data", observation_space, action_space, spec, storage
    )
    files.update_metadata({"dataset_id": "test-v0", "minari_version": minari.__version__})
    files.update_episodes(EpisodeBuffer(**episode) for episode in episodes)
    return folder


def open_file(folder):
    return h5py.File(folder / "data" / "main_data.hdf5", "a")


def damage(folder, episode):
    """Makes the episode with this number unreadable."""
    with open_file(folder) as file:
        del file[f"episode_{episode}/actions"]
