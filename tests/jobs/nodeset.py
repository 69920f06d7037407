"""Runs ClusterShell's `nodeset` for each line of input, which is a flag, a tab and a set.

Each answer is a line: the exit code, a tab and the output. Starting Python anew for each of several
hundred sets would take minutes.
"""

import contextlib
import io
import sys

from ClusterShell.CLI.Nodeset import main

for line in sys.stdin:
    sys.argv = ["nodeset", *line.rstrip("\n").split("\t")]
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(io.StringIO()):
        try:
            main()
        except SystemExit as end:
            code = end.code
    print(code, output.getvalue().strip(), sep="\t", flush=True)
