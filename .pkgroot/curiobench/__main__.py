from curiobench.bench.cli.commands import main

raise SystemExit(main())
