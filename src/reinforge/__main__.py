from reinforge.cli import main

main()
