"""Receives the benchmark's UDP stream with spead2, and answers the sender's questions.

Usage: receiver.py SOCKET_BUFFER. The packets are read, parsed and put together by spead2's own C++
thread. Python sees one heap for each MiB.
"""

import logging
import socket
import sys
import threading
import time

import spead2
import spead2.recv

HEAP_LEN = 1 << 20
HEAPS = 8

# Trials that lose packets are expected, and would log each incomplete heap.
logging.disable(logging.WARNING)

packets = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
packets.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, int(sys.argv[1]))
packets.bind(("127.0.0.1", 0))
port = packets.getsockname()[1]

pool = spead2.MemoryPool(0, HEAP_LEN, 2 * HEAPS, 2 * HEAPS)
stream = spead2.recv.Stream(
    spead2.ThreadPool(1),
    spead2.recv.StreamConfig(max_heaps=2, memory_allocator=pool),
    spead2.recv.RingStreamConfig(heaps=HEAPS),
)
stream.add_udp_reader(packets)


def consume():
    for _ in stream:
        pass


consumer = threading.Thread(target=consume)
consumer.start()

listener = socket.socket(socket.AF_UNIX)
listener.bind(f"\0verbstream-bench-udp-{port}")
listener.listen()
print(f"ready udp://127.0.0.1:{port}", flush=True)
control, _ = listener.accept()
while control.recv(1):
    control.sendall(f"{stream.stats.packets} {time.process_time_ns()}\n".encode())
stream.stop()
consumer.join()
