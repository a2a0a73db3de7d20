from fusedact.cli import main

raise SystemExit(main())
