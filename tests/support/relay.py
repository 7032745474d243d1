"""A slow link in front of a server: one delay, and one bandwidth each way that all connections share."""

import asyncio
import subprocess
import sys
from contextlib import contextmanager, suppress

# How far ahead of the link a sender may run, as a router's buffer lets it.
BUFFER_S = 0.02


@contextmanager
def relay(endpoint, latency_s=0.03, bytes_per_s=None):
    """An endpoint that leads to another. `latency_s` is the round trip."""
    command = [sys.executable, __file__, endpoint.rpartition(":")[2], str(latency_s), str(bytes_per_s or "inf")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


class Direction:
    def __init__(self, delay_s, bytes_per_s):
        self.delay_s, self.bytes_per_s, self.free_at = delay_s, bytes_per_s, 0.0

    async def carry(self, reader, writer):
        clock, in_flight = asyncio.get_running_loop().time, asyncio.Queue(256)

        async def deliver():
            with suppress(ConnectionError):
                while (item := await in_flight.get())[1]:
                    if item[0] > clock():
                        await asyncio.sleep(item[0] - clock())
                    writer.write(item[1])
                    await writer.drain()
            writer.close()

        delivery = asyncio.create_task(deliver())
        with suppress(ConnectionError):
            while not delivery.done() and (data := await reader.read(1 << 18)):
                self.free_at = max(self.free_at, clock()) + len(data) / self.bytes_per_s
                await in_flight.put((self.free_at + self.delay_s, data))
                if self.free_at - clock() > BUFFER_S:
                    await asyncio.sleep(self.free_at - clock() - BUFFER_S)
        await in_flight.put((0, b""))
        await delivery


async def serve(port, latency_s, bytes_per_s):
    up, down = (Direction(latency_s / 2, bytes_per_s) for _ in range(2))

    async def connect(reader, writer):
        await asyncio.sleep(latency_s)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 18)
        await asyncio.gather(up.carry(reader, far_writer), down.carry(far_reader, writer))

    server = await asyncio.start_server(connect, "127.0.0.1", 0, limit=1 << 18)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])))
