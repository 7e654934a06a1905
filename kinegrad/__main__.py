from _kinegrad_launcher import main

raise SystemExit(main())
