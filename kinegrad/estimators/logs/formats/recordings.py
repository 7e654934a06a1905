"""Opens ROS 1 bags, ROS 2 bags and MCAP files, and decodes their messages."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kinegrad.errors import FileError
from kinegrad.estimators.logs.formats.series import library_errors

Message = tuple[str, int, Any]  # the topic, when it was recorded [ns], and the contents


class Recording(NamedTuple):
    topics: dict[str, str]  # the type of each one's messages
    messages: Callable[[Collection[str]], Iterator[Message]]  # of these topics


def is_recording(path: Path) -> bool:
    return path.suffix.lower() in (".bag", ".db3", ".mcap") or (path / "metadata.yaml").is_file()


def open_recording(path: Path) -> contextlib.AbstractContextManager[Recording]:
    return (_open_mcap if path.is_file() and path.suffix.lower() == ".mcap" else _open_bag)(path)


@contextlib.contextmanager
def _open_bag(path: Path) -> Iterator[Recording]:
    with library_errors(path, "a ROS bag", "rosbags"):
        from rosbags.highlevel import AnyReader
        from rosbags.typesys import Stores, get_typestore

        def messages(topics: Collection[str]) -> Iterator[Message]:
            for link, time, data in bag.messages([x for x in bag.connections if x.topic in topics]):
                yield link.topic, time, bag.deserialize(data, link.msgtype)

        # Bags from before ROS 2 Iron do not hold the definitions of their messages.
        with AnyReader([path], default_typestore=get_typestore(Stores.ROS2_HUMBLE)) as bag:
            yield Recording({x.topic: x.msgtype for x in bag.connections}, messages)


@contextlib.contextmanager
def _open_mcap(path: Path) -> Iterator[Recording]:
    with path.open("rb") as file, library_errors(path, "an MCAP file", "mcap rosbags"):
        from mcap.reader import make_reader

        reader = make_reader(file)
        if (summary := reader.get_summary()) is None:
            raise FileError(f"'{path}' has no index. Add one with: mcap recover")

        def messages(topics: Collection[str]) -> Iterator[Message]:
            decoders = {
                k: _decoder(path, channel, summary.schemas.get(channel.schema_id))
                for k, channel in summary.channels.items()
                if channel.topic in topics
            }
            for _, channel, message in reader.iter_messages(list(topics)):
                yield channel.topic, message.log_time, decoders[channel.id](message.data)

        types = {k: schema.name for k, schema in summary.schemas.items()}
        topics = {x.topic: types.get(x.schema_id, "") for x in summary.channels.values()}
        yield Recording(topics, messages)


def _decoder(path: Path, channel: Any, schema: Any) -> Callable[[bytes], Any]:
    if channel.message_encoding == "json":
        return json.loads
    if schema is None or schema.encoding not in ("ros1msg", "ros2msg"):
        raise FileError(
            f"'{path}': the topic {channel.topic} is encoded as "
            f"{schema.encoding if schema else channel.message_encoding}. Only ros1msg, ros2msg "
            "and JSON can be read."
        )
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    package, _, name = schema.name.replace("/msg/", "/").rpartition("/")
    store, name = get_typestore(Stores.EMPTY), f"{package}/msg/{name}"
    store.register(get_types_from_msg(schema.data.decode(), name))
    decode = store.deserialize_ros1 if schema.encoding == "ros1msg" else store.deserialize_cdr
    return functools.partial(decode, typename=name)
