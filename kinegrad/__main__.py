from kinegrad.cli import main

raise SystemExit(main())
