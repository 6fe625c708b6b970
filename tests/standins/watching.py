"""Waiting for what other processes do."""

import time

import psutil


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def pids_in(folder):
    """Test repros announce each process as an empty file named PID.pid."""
    return [int(path.stem) for path in folder.glob("*.pid")]


def marked_processes(mark):
    """Every live process that was started with this text in its environment or arguments."""
    found = []
    for process in psutil.process_iter():
        try:
            if mark in str((process.environ(), process.cmdline())) and is_alive(process.pid):
                found.append(process)
        except psutil.Error:
            continue
    return found
