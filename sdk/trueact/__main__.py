from trueact.cli import main

main()
