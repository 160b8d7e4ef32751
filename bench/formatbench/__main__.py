from formatbench.cli.app import main

main()
