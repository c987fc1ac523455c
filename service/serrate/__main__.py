from serrate.cli.main import main

main()
