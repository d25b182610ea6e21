"""Ctrl-C, while other threads compile."""

import signal

from helpers import NEGATE, python

# A shell's background job inherits an ignored SIGINT.
HEEDING = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"


def test_ctrl_c_stops_a_warm_up_between_compiles():
    code = """if True:
        import atexit, os, signal, sys, threading, time
        atexit.register(lambda: print(model.stats.compiles < 50, model([1, 2])))
        import callmodule
        model = callmodule.load(sys.argv[1].encode(), cache_dir=False)
        def interrupt():
            while not model.stats.compiles:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt).start()
        os.cpu_count = lambda: 2
        try:
            model.warmup(*({"?": size} for size in range(1, 128)))
        except KeyboardInterrupt:
            print("stopped")"""
    assert python(HEEDING + code, NEGATE.decode()).splitlines() == ["stopped", "True [-1. -2.]"]


def test_ctrl_c_during_exit_does_not_tear_python_down_under_a_compile():
    code = """if True:
        import signal, sys, threading, time, callmodule
        from callmodule._xla.client import Devices
        model, started = callmodule.load(sys.argv[1].encode(), buckets="auto", cache_dir=False), threading.Event()
        model.warmup({"?": 16})
        def interrupted_compile(*arguments, original=Devices.compile, **options):
            started.set()
            while threading.main_thread().is_alive():
                time.sleep(0.001)
            time.sleep(0.2)
            while True:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                original(*arguments, **options)
        Devices.compile = interrupted_compile
        sys.stdout.reconfigure(write_through=False)
        print(model([1, 2, 3]))
        started.wait()"""
    assert python(HEEDING + code, NEGATE.decode(), status=-signal.SIGINT) == "[-1. -2. -3.]"
