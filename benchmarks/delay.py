"""A TCP proxy that adds latency, for kernels without netem:

python -m benchmarks.delay LISTEN_HOST:PORT TARGET_HOST:PORT ROUND_TRIP_SECONDS
"""

import asyncio
import sys
import time
from contextlib import suppress


async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: float) -> None:
    on_their_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(256)

    async def read() -> None:
        with suppress(OSError):
            while data := await reader.read(2**16):
                await on_their_way.put((time.monotonic() + seconds, data))
        await on_their_way.put((time.monotonic() + seconds, b""))

    reading = asyncio.create_task(read())
    with suppress(OSError):
        while (entry := await on_their_way.get())[1]:
            await asyncio.sleep(entry[0] - time.monotonic())
            writer.write(entry[1])
            await writer.drain()
    reading.cancel()
    writer.close()


async def serve(listen: str, target: str, round_trip: float) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            far_reader, far_writer = await asyncio.open_connection(*target.split(":"))
        except OSError:
            return writer.close()
        await asyncio.gather(forward(reader, far_writer, round_trip / 2), forward(far_reader, writer, round_trip / 2))
        return None

    await (await asyncio.start_server(connect, *listen.split(":"))).serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], sys.argv[2], float(sys.argv[3])))
