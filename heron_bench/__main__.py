from heron_bench.cli.app import main

main()
